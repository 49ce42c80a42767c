// Causal attention over the paged cache.
//
// The cache is [page][layer][kv head][keys, then values], in words that each hold two bfloat16:
//   keys    [dimension / 2][PAGE]             a position's dimensions d and d + 1
//   values  [dimension / BLOCK][PAGE][LANES]  a position's dimensions d and d + LANES of a block
// So scores have a lane for each position, and outputs a lane for each dimension. Either sums in one
// fixed order, and a position that a query may not see adds exactly zero.
#pragma once

#include <cmath>

#include "model.h"

constexpr int BLOCK = 2 * LANES;

// One key-value head's cache, as one sequence sees it.
struct HeadCache {
    uint32_t* words;
    const int* pages;
    long page_words, key_words;

    HeadCache(const Model& model, const Layer& layer, const int* pages, int kv_head) : pages(pages) {
        key_words = round_up(model.head_size, BLOCK) / 2 * PAGE;
        page_words = long{model.layer_count} * model.kv_heads * 2 * key_words;
        words = layer.cache + kv_head * 2 * key_words;
    }
    uint32_t* keys(int position) const { return words + pages[position / PAGE] * page_words; }
    uint32_t* values(int position) const { return keys(position) + key_words; }

    void write(int position, const float* key, const float* value, int head_size) const {
        uint32_t *key_pairs = keys(position) + position % PAGE, *lanes = values(position) + position % PAGE * LANES;
        for (int d = 0; d < head_size; d += 2) key_pairs[d / 2 * PAGE] = bf16_pair(key[d], key[d + 1]);
        for (int d = 0; d < head_size; d += BLOCK, lanes += PAGE * LANES) {
            float block[BLOCK] = {};
            std::copy_n(value + d, std::min(BLOCK, head_size - d), block);
            for (int lane = 0; lane < LANES; lane++) lanes[lane] = bf16_pair(block[lane], block[lane + LANES]);
        }
    }
};

// One head of one token. It sees the positions from `begin` up to, but not including, `end`.
struct Query {
    const float* vector;
    float* output;
    int begin, end;
};

// Scores whole pages, unwritten positions included. `exponentiate` discards those.
template <int R>
void score_keys(const HeadCache& cache, const Query* queries, int head_size, float* const (&scores)[R]) {
    constexpr int C = PAGE / LANES;
    const float* vectors[R];
    UNROLL for (int r = 0; r < R; r++) vectors[r] = queries[r].vector;
    int end = queries[R - 1].end;
    for (int position = queries[0].begin / PAGE * PAGE; position < end; position += PAGE) {
        const uint32_t *keys = cache.keys(position), *next = cache.keys(std::min(position + PAGE, end - 1));
        Floats sums[R][C] = {};
        for (long d = 0; d < head_size; d += 2, keys += PAGE, next += PAGE) {
            __builtin_prefetch(next);
            __builtin_prefetch(keys + cache.key_words);
            add_widened_pairs(sums, vectors, d, reinterpret_cast<const char*>(keys), sizeof(Words));
        }
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int c = 0; c < C; c++) store(scores[r] + position + c * LANES, sums[r][c]);
    }
}

// Turns the scores from `begin` to `end` into softmax weights, and returns the sum to divide them by.
inline float exponentiate(float* scores, const Query& query, int begin, int end) {
    Ints lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    auto visible = [&](int position) { return (lanes >= query.begin - position) & (lanes < query.end - position); };
    begin -= begin % LANES;

    Floats largest = splat(-INFINITY), total = {};
    for (int position = begin; position < end; position += LANES)
        largest = larger(largest, visible(position) ? load<Floats>(scores + position) : splat(-INFINITY));
    float shift = max_of(largest);
    for (int position = begin; position < end; position += LANES) {
        Floats weights = visible(position) ? exponential(load<Floats>(scores + position) - shift) : Floats{};
        store(scores + position, weights);
        total += weights;
    }
    return sum_of(total);
}

// Reads only written positions: the rest of a page may hold a NaN, which a weight of zero would not hide.
template <int R>
void mix_values(const HeadCache& cache, const Query* queries, int head_size, float* const (&weights)[R],
                const float (&totals)[R]) {
    for (int d = 0; d < head_size; d += BLOCK) {
        Floats sums[R][2] = {};
        for (long position = queries[0].begin, end = queries[R - 1].end; position < end;) {
            const uint32_t* values = cache.values(position) + (d / BLOCK * PAGE + position % PAGE) * LANES;
            for (long stop = std::min(end, round_up(position + 1, PAGE)); position < stop; position++) {
                Words pairs = load<Words>(values);
                values += LANES;
                UNROLL for (int r = 0; r < R; r++) {
                    Floats weight = splat(weights[r][position]);
                    sums[r][0] = multiply_add(weight, first_bf16(pairs), sums[r][0]);
                    sums[r][1] = multiply_add(weight, second_bf16(pairs), sums[r][1]);
                }
            }
        }
        UNROLL for (int r = 0; r < R; r++) {
            Floats block[2] = {sums[r][0] / totals[r], sums[r][1] / totals[r]};
            memcpy(queries[r].output + d, block, std::min(BLOCK, head_size - d) * sizeof(float));
        }
    }
}

// R queries that share a cache, in order of position. `scratch` has R rows of `width` scores.
template <int R> void attend(const HeadCache& cache, const Query* queries, int head_size, float* scratch, long width) {
    float *scores[R], totals[R];
    for (int r = 0; r < R; r++) scores[r] = scratch + r * width;
    score_keys(cache, queries, head_size, scores);
    for (int r = 0; r < R; r++) totals[r] = exponentiate(scores[r], queries[r], queries[0].begin, queries[R - 1].end);
    mix_values(cache, queries, head_size, scores, totals);
}
