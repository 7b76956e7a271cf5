/* Runs a file from fastexec.export, with neither torch nor Python. docs/export.md is the guide.
 *
 * One thread at a time may use a program. Threads can each load their own.
 */

#ifndef FASTEXEC_H
#define FASTEXEC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FASTEXEC_API __attribute__((visibility("default")))
#define FASTEXEC_MAX_RANK 8
#define FASTEXEC_FREE_SIZE (-1)

typedef struct fastexec_program fastexec_program;

enum fastexec_dtype {
  FASTEXEC_BOOL,
  FASTEXEC_INT64,
  FASTEXEC_FLOAT32,
  FASTEXEC_FLOAT64,
  FASTEXEC_BFLOAT16,
  FASTEXEC_FLOAT16,
  FASTEXEC_INT32,
  FASTEXEC_INT16,
  FASTEXEC_INT8,
  FASTEXEC_UINT8
};

enum fastexec_status { FASTEXEC_OK, FASTEXEC_WRONG_DTYPE, FASTEXEC_WRONG_INPUT, FASTEXEC_WRONG_INDEX, FASTEXEC_FAILED };

/* A contiguous tensor, in row-major order. */
typedef struct {
  void* data;
  int32_t dtype; /* a fastexec_dtype */
  int32_t rank;
  int64_t sizes[FASTEXEC_MAX_RANK];
} fastexec_tensor;

/* A field that is 0 has its default. */
typedef struct {
  int32_t threads;      /* for large operations; by default 1, the caller's */
  int64_t memory_limit; /* bytes, for the file and the tensors of a call; by default the machine's memory */
} fastexec_options;

/* These return NULL if they fail. `options` may be NULL. The program keeps its own copy of the bytes. */
FASTEXEC_API fastexec_program* fastexec_load(const char* path, const fastexec_options* options);
FASTEXEC_API fastexec_program* fastexec_load_bytes(const void* bytes, size_t size, const fastexec_options* options);

/* Accepts NULL. */
FASTEXEC_API void fastexec_free(fastexec_program* program);

/* The inputs and the outputs, as a line of text that lives as long as the program. */
FASTEXEC_API const char* fastexec_describe(const fastexec_program* program);

FASTEXEC_API int fastexec_input_count(const fastexec_program* program);
FASTEXEC_API int fastexec_output_count(const fastexec_program* program);

/* These fill in the dtype, the rank and the sizes, which may be FASTEXEC_FREE_SIZE, and set `data` to NULL.
 * They return the tensor's name, or NULL if there is no such tensor. */
FASTEXEC_API const char* fastexec_describe_input(const fastexec_program* program, int index, fastexec_tensor* tensor);
FASTEXEC_API const char* fastexec_describe_output(const fastexec_program* program, int index, fastexec_tensor* tensor);

/* Whether the exported function writes to this input. */
FASTEXEC_API int fastexec_writes_input(const fastexec_program* program, int index);

/* Runs the program, fills in `outputs`, and returns a fastexec_status.
 *
 * The outputs' data belongs to the program. It lasts until the next run has succeeded, so it can be an input of that
 * run. A run allocates nothing if a recent one has had its sizes and has taken its branches.
 */
FASTEXEC_API int fastexec_run(fastexec_program* program, const fastexec_tensor* inputs, int input_count,
                              fastexec_tensor* outputs, int output_count);

/* Puts the state that the program keeps between runs back to what the file holds. */
FASTEXEC_API void fastexec_reset(fastexec_program* program);

/* Why this thread's latest failed call has failed. The text lasts until another fails. */
FASTEXEC_API const char* fastexec_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
