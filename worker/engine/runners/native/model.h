// What Python hands to the kernel. library.py mirrors these structures, field by field.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

constexpr int PAGE = 16;   // Positions in a page of the KV cache.
constexpr int GROUP = 64;  // Both sides of a matrix are padded with zeros to a multiple of this.
constexpr int STRIPS = 4;  // Vectors of outputs that are computed together, as a panel.
constexpr int TILE = 6;    // The most rows whose sums fit in registers at once.
constexpr int PANEL = STRIPS * LANES;

struct Matrix {
    char* strips;       // See matmul.h.
    const float* bias;  // Or null.
    int inputs, outputs;
    int is_int8;  // The same in all that are multiplied. Only embeddings may differ.
};

struct Layer {
    Matrix query_key_value, attention_output, gate_up, down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // Or null.
    uint32_t* cache;                     // See attention.h.
    int window;                          // How many positions a token sees, itself included.
};

struct Model {
    const Layer* layers;
    const float* final_norm;
    const float* rope_frequencies;  // [head_size / 2]
    Matrix embeddings, head;        // Each has an output for each token. Tied ones share their strips.
    int layer_count, hidden_size, heads, kv_heads, head_size;
    float norm_epsilon, rope_scale;
};

// One token of a step. Those of one sequence are adjacent and in order.
struct Row {
    int token, position;
    int page_table;  // Where its sequence's pages begin in `Step::pages`.
};

struct Step {
    const Row* rows;
    const int* pages;
    const int* output_rows;  // The rows whose logits are wanted, in ascending order.
    float* logits;           // [output][head.outputs]
    int row_count, output_count, threads;
};

constexpr long round_up(long value, long unit) { return (value + unit - 1) / unit * unit; }

// Calls `function` with `count`, from 1 to TILE, as a compile-time constant.
template <int R = TILE, class Function> INLINE void with_constant(int count, Function function) {
    if (count == R) function(std::integral_constant<int, R>{});
    else if constexpr (R > 1) with_constant<R - 1>(count, function);
}
