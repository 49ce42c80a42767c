// One step of a Llama-family model, from token ids to logits, by one team of OpenMP threads.
//
// Activations are float, and a row's padding is always zero. Each phase splits its loop among the
// team and ends in a barrier.

#include <omp.h>

#include <new>
#include <vector>

#include "attention.h"
#include "matmul.h"

namespace {

// `source` may be `target`.
void rms_norm(const float* source, const float* weights, int size, float epsilon, float* target) {
    Floats squares = {};
    int i = 0;
    for (; i + LANES <= size; i += LANES) squares += load<Floats>(source + i) * load<Floats>(source + i);
    float sum = sum_of(squares);
    for (; i < size; i++) sum += source[i] * source[i];
    float scale = 1 / std::sqrt(sum / size + epsilon);
    for (i = 0; i < size; i++) target[i] = source[i] * scale * weights[i];
}

// `rotation` has the cosines, then the sines. Dimension d turns together with d + size / 2.
void rotate(float* head, const float* rotation, int size, float scale) {
    for (int d = 0, half = size / 2; d < half; d++) {
        float x = head[d], y = head[d + half], cosine = rotation[d], sine = rotation[d + half];
        head[d] = (x * cosine - y * sine) * scale;
        head[d + half] = (y * cosine + x * sine) * scale;
    }
}

// Up to TILE queries of one sequence and one key-value head. They are numbered row * sharing + head,
// where `sharing` query heads use each key-value head.
struct AttentionTask {
    int kv_head, first_query, count;
};

// [row][width]
template <class T> struct Rows {
    long width;
    std::vector<T> values;

    Rows(long rows, long width) : width(width), values(rows * width) {}
    T* operator[](long row) { return values.data() + row * width; }
};

template <class Format> class Forward {
  public:
    // Allocates everything, since an exception cannot leave a team of threads.
    Forward(const Model& model, const Step& step)
        : model(model),
          step(step),
          rows(step.rows, step.rows + step.row_count),
          sharing(model.heads / model.kv_heads),
          residual(step.row_count, model.head.inputs),
          rotations(step.row_count, model.head_size),
          projected(step.row_count, model.layers->query_key_value.outputs),
          attended(step.row_count, model.layers->attention_output.inputs),
          gated(step.row_count, model.layers->down.inputs),
          normalized(step.threads, model.head.inputs),
          scores(step.threads * TILE, round_up(longest_context(step), PAGE)),
          encoded(step.row_count * encoded_size<Format>(std::max({residual.width, attended.width, gated.width}))) {
        plan_attention();
    }

    void run() {
#pragma omp parallel num_threads(step.threads)
        {
            embed();
            for (int number = 0; number < model.layer_count; number++) {
                const Layer& layer = model.layers[number];
                project(residual, layer.attention_norm, layer.query_key_value, Finish::STORE, projected[0]);
                rotate_and_cache(layer);
                if (number == model.layer_count - 1) keep_only_outputs();
                attend_all(layer);
                project(attended, nullptr, layer.attention_output, Finish::ADD, residual[0]);
                project(residual, layer.mlp_norm, layer.gate_up, Finish::SWIGLU, gated[0]);
                project(gated, nullptr, layer.down, Finish::ADD, residual[0]);
            }
            project(residual, model.final_norm, model.head, Finish::STORE, step.logits);
        }
    }

  private:
    const Model& model;
    const Step& step;
    std::vector<Row> rows;
    const int sharing;
    Rows<float> residual, rotations;
    Rows<float> projected;  // The query heads, then the key heads, then the value heads.
    Rows<float> attended, gated;
    Rows<float> normalized, scores;               // Each thread has its own rows.
    std::vector<typename Format::Value> encoded;  // The input of the current product.
    std::vector<AttentionTask> tasks;

    static int longest_context(const Step& step) {
        int longest = 0;
        for (int row = 0; row < step.row_count; row++) longest = std::max(longest, step.rows[row].position + 1);
        return longest;
    }

    int row_count() const { return rows.size(); }

    void plan_attention() {
        tasks.clear();
        for (int first = 0, end = 0; first < row_count(); first = end) {
            while (end < row_count() && rows[end].page_table == rows[first].page_table) end++;
            for (int kv_head = 0; kv_head < model.kv_heads; kv_head++)
                for (int query = first * sharing; query < end * sharing; query += TILE)
                    tasks.push_back({kv_head, query, std::min(TILE, end * sharing - query)});
        }
    }

    void embed() {
#pragma omp for
        for (int row = 0; row < row_count(); row++) {
            (model.embeddings.is_int8 ? unpack<Int8> : unpack<Bf16>)(model.embeddings, rows[row].token, residual[row]);
            for (int d = 0, half = model.head_size / 2; d < half; d++) {
                // The angle is rounded to float, as in transformers. Double then hides differences between libms.
                double angle = rows[row].position * model.rope_frequencies[d];
                rotations[row][d] = std::cos(angle) * model.rope_scale;
                rotations[row][d + half] = std::sin(angle) * model.rope_scale;
            }
        }
    }

    void encode(const float* source, const float* norm, int inputs, long row) {
        if (norm) {
            float* target = normalized[omp_get_thread_num()];
            rms_norm(source, norm, model.hidden_size, model.norm_epsilon, target);
            source = target;
        }
        auto* target = encoded.data() + row * encoded_size<Format>(inputs);
        for (int i = 0; i < inputs; i += GROUP, target += Format::ROW_GROUP) Format::encode(source + i, target);
    }

    void project(Rows<float>& source, const float* norm, const Matrix& matrix, Finish finish, float* result) {
#pragma omp for
        for (int row = 0; row < row_count(); row++) encode(source[row], norm, matrix.inputs, row);
        Product<Format>{matrix, encoded.data(), finish, result}.compute(row_count());
    }

    void rotate_and_cache(const Layer& layer) {
        const int size = model.head_size;
        const float query_scale = 1 / std::sqrt(static_cast<float>(size));
#pragma omp for
        for (int row = 0; row < row_count(); row++) {
            float* head = projected[row];
            for (int number = 0; number < model.heads + model.kv_heads; number++, head += size) {
                bool is_query = number < model.heads;
                if (const float* norm = is_query ? layer.query_norm : layer.key_norm)
                    rms_norm(head, norm, size, model.norm_epsilon, head);
                rotate(head, rotations[row], size, is_query ? query_scale : 1);
                if (is_query) continue;
                HeadCache cache(model, layer, step.pages + rows[row].page_table, number - model.heads);
                cache.write(rows[row].position, head, head + model.kv_heads * size, size);
            }
        }
    }

    // Once the last layer has cached a row's key and value, only its logits are left to want it for.
    // This shrinks the vectors, and so allocates nothing.
    void keep_only_outputs() {
#pragma omp single
        if (step.output_count < row_count()) {
            for (int output = 0; output < step.output_count; output++) {
                int row = step.output_rows[output];
                rows[output] = rows[row];
                memmove(residual[output], residual[row], residual.width * sizeof(float));
                memmove(projected[output], projected[row], projected.width * sizeof(float));
            }
            rows.resize(step.output_count);
            plan_attention();
        }
    }

    void attend_all(const Layer& layer) {
#pragma omp for schedule(dynamic)
        for (size_t number = 0; number < tasks.size(); number++) {
            const AttentionTask& task = tasks[number];
            Query queries[TILE];
            for (int i = 0; i < task.count; i++) {
                int row = (task.first_query + i) / sharing, end = rows[row].position + 1;
                int offset = (task.kv_head * sharing + (task.first_query + i) % sharing) * model.head_size;
                queries[i] = {projected[row] + offset, attended[row] + offset, std::max(0, end - layer.window), end};
            }
            const int* pages = step.pages + rows[task.first_query / sharing].page_table;
            HeadCache cache(model, layer, pages, task.kv_head);
            float* scratch = scores[omp_get_thread_num() * TILE];
            with_constant(task.count, [&](auto count) {
                attend<decltype(count)::value>(cache, queries, model.head_size, scratch, scores.width);
            });
        }
    }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// The sizes by which Python lays out the weights and the cache.
EXPORT const int vector_lanes = LANES, group_size = GROUP, page_size = PAGE;

EXPORT long packed_bytes(const Matrix* matrix) {
    return STRIPS * (matrix->is_int8 ? stream_bytes<Int8> : stream_bytes<Bf16>)(*matrix);
}

EXPORT void pack_matrix(const Matrix* matrix, const uint16_t* const* rows, int length, int threads) {
    (matrix->is_int8 ? pack<Int8> : pack<Bf16>)(*matrix, rows, length, threads);
}

// False if memory ran out, in which case nothing was changed.
EXPORT bool run_step(const Model* model, const Step* step) {
    try {
        if (model->head.is_int8) Forward<Int8>(*model, *step).run();
        else Forward<Bf16>(*model, *step).run();
        return true;
    } catch (const std::bad_alloc&) {
        return false;
    }
}
