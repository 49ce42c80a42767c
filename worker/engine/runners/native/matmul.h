// Rows of activations times a matrix of weights.
//
// A strip holds all the weights of one vector of outputs, and STRIPS strips make a panel. Each output has
// a lane to itself, and sums its inputs first to last. That order is the same for any tile, thread or
// batch, which is what makes the logits bit-identical.
//
// A matrix is [strip of a panel][panel], so a thread that goes from panel to panel reads STRIPS streams of
// memory, each front to back. A core fetches several streams much faster than it fetches one.
//
// A format says how a strip is laid out, how a GROUP of activations is encoded, and how they multiply.
#pragma once

#include "model.h"

// Some strips of one panel, which lie `gap` bytes apart.
struct Strips {
    const char* first;
    long gap;
};

// Walks ahead of the arithmetic in every stream, asking for weights that will be needed next.
struct Prefetcher {
    const char* next;
    long stride;

    INLINE void advance(long gap) {
        UNROLL for (int strip = 0; strip < STRIPS; strip++) __builtin_prefetch(next + strip * gap);
        next += stride;
    }
};

// A tile of C strips multiplies this many pairs of inputs for each advance, which uses up a line for each stream.
template <class Format> constexpr int pairs_per_advance(int C) { return STRIPS * CACHE_LINE / Format::PAIR_BYTES / C; }

// A strip is bfloat16 [input / 2][LANES][2]: a word holds one output's weights for two inputs.
struct Bf16 {
    static constexpr int PAIR_BYTES = 4 * LANES, GROUP_BYTES = GROUP / 2 * PAIR_BYTES;

    // Writes one output's weights for a GROUP of inputs, at its `lane` of a strip's group.
    static void pack(const uint16_t* weights, char* group, int lane) {
        for (int k = 0; k < GROUP; k += 2) store(group + k / 2 * PAIR_BYTES + 4 * lane, load<uint32_t>(weights + k));
    }

    static float weight(const char* group, int lane, int k) {
        return from_bf16(load<uint16_t>(group + k / 2 * PAIR_BYTES + 4 * lane + k % 2 * 2));
    }

#if VECTOR_BITS == 512
    using Value = uint16_t;
    static constexpr int ROW_GROUP = GROUP;  // Values that a group of activations takes.
    static void encode(const float* group, Value* target) {
        for (int i = 0; i < GROUP; i++) target[i] = to_bf16(group[i]);
    }

    template <int R, int C>
    static INLINE void add_pair(Floats (&sums)[R][C], const Value* const (&rows)[R], long k, Strips pairs) {
        UNROLL for (int r = 0; r < R; r++) {
            Words input = splat(load<uint32_t>(rows[r] + k));
            UNROLL for (int c = 0; c < C; c++)
                sums[r][c] = add_bf16_pairs(sums[r][c], load<Words>(pairs.first + c * pairs.gap), input);
        }
    }
#else
    using Value = float;  // AVX2 cannot multiply bfloat16, so there is nothing to gain by rounding.
    static constexpr int ROW_GROUP = GROUP;
    static void encode(const float* group, Value* target) { std::copy_n(group, GROUP, target); }

    template <int R, int C>
    static INLINE void add_pair(Floats (&sums)[R][C], const Value* const (&rows)[R], long k, Strips pairs) {
        add_widened_pairs(sums, rows, k, pairs.first, pairs.gap);
    }
#endif

    // Adds R rows times C strips.
    template <int R, int C>
    static INLINE void multiply(Floats (&sums)[R][C], const Value* const (&rows)[R], int inputs, Strips strips,
                                Prefetcher& ahead) {
        constexpr int PAIRS = pairs_per_advance<Bf16>(C);
        for (long k = 0; k < inputs; k += 2 * PAIRS, strips.first += PAIRS * PAIR_BYTES) {
            ahead.advance(strips.gap);
            UNROLL for (int pair = 0; pair < PAIRS; pair++)
                add_pair(sums, rows, k + 2 * pair, {strips.first + pair * PAIR_BYTES, strips.gap});
        }
    }
};

// For each GROUP of inputs, a strip has int8 [GROUP / 2][LANES][2], then a float scale for each output.
// A group of activations is int16 [GROUP], then its float scale. Sums within a group are exact.
struct Int8 {
    static constexpr int PAIR_BYTES = 2 * LANES, SCALES = GROUP / 2 * PAIR_BYTES, GROUP_BYTES = SCALES + sizeof(Floats);
    using Value = int16_t;
    static constexpr int ROW_GROUP = GROUP + sizeof(float) / sizeof(Value);

    // The largest magnitude in a group, or NaN if any is not finite. Integers have no NaN, so a scale passes one on.
    static INLINE float magnitude(const float* group) {
        Floats largest = splat(1e-20f), zero_or_nan = {};
        for (int i = 0; i < GROUP; i += LANES) {
            Floats values = load<Floats>(group + i);
            largest = larger(largest, larger(values, -values));
            zero_or_nan += values * 0;
        }
        return max_of(largest) + sum_of(zero_or_nan);
    }

    static void pack(const uint16_t* weights, char* group, int lane) {
        float values[GROUP];
        std::transform(weights, weights + GROUP, values, from_bf16);
        float scale = magnitude(values) / INT8_MAX;
        int8_t bytes[GROUP];
        for (int k = 0; k < GROUP; k++) {
            float rounded = values[k] / scale + ROUNDER;
            bytes[k] = static_cast<int8_t>(load<uint32_t>(&rounded));
        }
        for (int k = 0; k < GROUP; k += 2) memcpy(group + k / 2 * PAIR_BYTES + 2 * lane, bytes + k, 2);
        store(group + SCALES + lane * sizeof(float), scale);
    }

    static float weight(const char* group, int lane, int k) {
        float scale = load<float>(group + SCALES + lane * sizeof(float));
        return load<int8_t>(group + k / 2 * PAIR_BYTES + 2 * lane + k % 2) * scale;
    }

    static void encode(const float* group, Value* target) {
        float scale = magnitude(group) / INT16_MAX, inverse = 1 / scale;
        for (int i = 0; i < GROUP; i++) {
            float rounded = group[i] * inverse + ROUNDER;
            target[i] = static_cast<Value>(load<uint32_t>(&rounded));
        }
        store(target + GROUP, scale);
    }

    template <int R, int C>
    static INLINE void add_pair(Ints (&sums)[R][C], const Value* const (&rows)[R], long k, Strips pairs) {
        Words weights[C];
        UNROLL for (int c = 0; c < C; c++) weights[c] = widen_int8(pairs.first + c * pairs.gap);
        UNROLL for (int r = 0; r < R; r++) {
            Words input = splat(load<uint32_t>(rows[r] + k));
            UNROLL for (int c = 0; c < C; c++) sums[r][c] = add_int16_pairs(sums[r][c], weights[c], input);
        }
    }

    template <int R, int C>
    static INLINE void multiply(Floats (&sums)[R][C], const Value* const (&rows)[R], int inputs, Strips strips,
                                Prefetcher& ahead) {
        constexpr int PAIRS = pairs_per_advance<Int8>(C);
        for (long at = 0; at < inputs / GROUP * ROW_GROUP; at += ROW_GROUP, strips.first += sizeof(Floats)) {
            Ints exact[R][C] = {};
            NO_UNROLL for (long k = at; k < at + GROUP; k += 2 * PAIRS, strips.first += PAIRS * PAIR_BYTES) {
                ahead.advance(strips.gap);
                UNROLL for (int pair = 0; pair < PAIRS; pair++)
                    add_pair(exact, rows, k + 2 * pair, {strips.first + pair * PAIR_BYTES, strips.gap});
            }
            UNROLL for (int c = 0; c < C; c++) {
                Floats scales = load<Floats>(strips.first + c * strips.gap);
                UNROLL for (int r = 0; r < R; r++) {
                    Floats scale = scales * load<float>(rows[r] + at + GROUP);
                    sums[r][c] = multiply_add(__builtin_convertvector(exact[r][c], Floats), scale, sums[r][c]);
                }
            }
        }
    }
};

template <class Format> constexpr long encoded_size(int inputs) { return inputs / GROUP * Format::ROW_GROUP; }

template <class Format> long strip_bytes(const Matrix& matrix) {
    return matrix.inputs / GROUP * long{Format::GROUP_BYTES};
}

template <class Format> long stream_bytes(const Matrix& matrix) {
    return matrix.outputs / PANEL * strip_bytes<Format>(matrix);
}

template <class Format> char* strip_of(const Matrix& matrix, int output) {
    char* stream = matrix.strips + output % PANEL / LANES * stream_bytes<Format>(matrix);
    return stream + output / PANEL * strip_bytes<Format>(matrix);
}

// Fills a matrix's strips. For each output, `rows` has `length` bfloat16 weights, or null if it is padding.
template <class Format> void pack(const Matrix& matrix, const uint16_t* const* rows, int length, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int output = 0; output < matrix.outputs; output++) {
        char* group = strip_of<Format>(matrix, output);
        for (int k = 0; k < matrix.inputs; k += GROUP, group += Format::GROUP_BYTES) {
            uint16_t weights[GROUP] = {};
            if (rows[output]) memcpy(weights, rows[output] + k, std::min(GROUP, length - k) * sizeof *weights);
            Format::pack(weights, group, output % LANES);
        }
    }
}

// Reads one output's weights back. That is how a token finds its embedding, which a tied head then shares.
template <class Format> void unpack(const Matrix& matrix, int output, float* weights) {
    const char* group = strip_of<Format>(matrix, output);
    for (int first = 0; first < matrix.inputs; first += GROUP, group += Format::GROUP_BYTES)
        for (int k = 0; k < GROUP; k++) weights[first + k] = Format::weight(group, output % LANES, k);
}

enum class Finish {
    STORE,
    ADD,     // To the residual stream.
    SWIGLU,  // Vectors of outputs alternate between gate and up, and each two give one of silu(gate) * up.
};

// A matrix, its encoded input [row][encoded_size], and where the result goes.
template <class Format> struct Product {
    const Matrix& matrix;
    const typename Format::Value* input;
    Finish finish;
    float* result;  // [row][outputs], or half as wide after SWIGLU.

    // Every thread of the team calls this, and all have finished when it returns.
    void compute(int rows) const {
        // A block of rows stays in the second-level cache while every panel passes over it.
        long row_bytes = encoded_size<Format>(matrix.inputs) * sizeof *input;
        long most_rows = std::max<long>(8 * TILE, 192 * 1024 / row_bytes);
        int blocks = (rows + most_rows - 1) / most_rows;
        for (int block = 0; block < blocks; block++) {
#pragma omp for schedule(guided) nowait
            for (int output = 0; output < matrix.outputs; output += PANEL)
                compute_panel(output, rows * block / blocks, rows * (block + 1) / blocks);
        }
#pragma omp barrier
    }

  private:
    // With 16 registers, only two rows can take all of a panel's strips at once.
    static constexpr int strips_at_once(int rows) { return LANES == 16 || rows <= 2 ? STRIPS : 2; }

    void compute_panel(int output, int first_row, int end_row) const {
        const char* panel = strip_of<Format>(matrix, output);
        long gap = stream_bytes<Format>(matrix), bytes = strip_bytes<Format>(matrix);
        int rows = end_row - first_row, tiles = (rows + TILE - 1) / TILE;
        // One pass over a panel is bound by memory. Several are not, and share fetching the next.
        bool is_one_pass = tiles == 1 && strips_at_once(rows) == STRIPS;
        long advances = tiles * (matrix.inputs / 2 / pairs_per_advance<Format>(STRIPS));
        Prefetcher ahead = {panel + (is_one_pass ? 8 * CACHE_LINE : bytes), (bytes + advances - 1) / advances};
        for (int tile = 0; tile < tiles; tile++) {
            int row = rows * tile / tiles;
            with_constant(rows * (tile + 1) / tiles - row, [&](auto count) {
                constexpr int R = decltype(count)::value, C = strips_at_once(R);
                for (int strip = 0; strip < STRIPS; strip += C)
                    ahead = compute_tile<R, C>({panel + strip * gap, gap}, first_row + row, output + strip * LANES, ahead);
            });
        }
    }

    template <int R, int C>
    __attribute__((noinline)) Prefetcher compute_tile(Strips strips, long row, int output, Prefetcher ahead) const {
        const typename Format::Value* rows[R];
        UNROLL for (int r = 0; r < R; r++) rows[r] = input + (row + r) * encoded_size<Format>(matrix.inputs);
        Floats sums[R][C] = {};
        Format::multiply(sums, rows, matrix.inputs, strips, ahead);
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int c = 0; c < C; c += 2) write(row + r, output + c * LANES, sums[r][c], sums[r][c + 1]);
        return ahead;
    }

    INLINE void write(long row, int output, Floats left, Floats right) const {
        if (matrix.bias) {
            left += load<Floats>(matrix.bias + output);
            right += load<Floats>(matrix.bias + output + LANES);
        }
        long offset = row * matrix.outputs + output;
        if (finish == Finish::SWIGLU) return store(result + offset / 2, left / (1 + exponential(-left)) * right);
        if (finish == Finish::ADD) {
            left += load<Floats>(result + offset);
            right += load<Floats>(result + offset + LANES);
        }
        store(result + offset, left);
        store(result + offset + LANES, right);
    }
};
