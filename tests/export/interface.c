/* Checks fastexec.h against the files that test_c_interface.py gives it: one that runs, and one that needs torch. */

#include <assert.h>
#include <fastexec.h>
#include <stdio.h>
#include <string.h>

/* These take the place of glibc's, also for the libraries. */
static long allocations;
void* __libc_malloc(size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
int posix_memalign(void** data, size_t alignment, size_t size) {
  return ++allocations, !(*data = __libc_memalign(alignment, size));
}

static int says(const char* text) { return strstr(fastexec_last_error(), text) != NULL; }

static float values[64 * 256];
static char bytes[1 << 20];

int main(int argc, char** argv) {
  assert(argc == 3);
  assert(!fastexec_load("missing", NULL) && says("missing cannot be read"));
  assert(!fastexec_load(argv[2], NULL) && says("needs torch for the operator rand"));
  const size_t size = fread(bytes, 1, sizeof bytes, fopen(argv[1], "rb"));
  assert(!fastexec_load_bytes(bytes, size - 1, NULL) && says("cut short"));
  const fastexec_options options = {2, 0};
  fastexec_program* program = fastexec_load_bytes(bytes, size, &options);
  assert(program && fastexec_input_count(program) == 1 && fastexec_output_count(program) == 2);
  memset(bytes, 0, size);

  fastexec_tensor input, outputs[2];
  assert(!strcmp(fastexec_describe_input(program, 0, &input), "x") && !fastexec_writes_input(program, 0));
  assert(input.dtype == FASTEXEC_FLOAT32 && input.rank == 2);
  assert(input.sizes[0] == FASTEXEC_FREE_SIZE && input.sizes[1] == 256);
  assert(fastexec_describe_output(program, 1, outputs) && outputs->dtype == FASTEXEC_INT64 && outputs->rank == 0);
  assert(!fastexec_describe_output(program, 2, outputs));

  assert(fastexec_run(program, &input, 1, outputs, 2) == FASTEXEC_WRONG_INPUT && says("got float32[-1, 256]"));
  input.sizes[0] = 64;
  assert(fastexec_run(program, &input, 1, outputs, 2) == FASTEXEC_WRONG_INPUT && says("x has no data"));
  input.data = values;
  assert(fastexec_run(program, &input, 1, outputs, 1) == FASTEXEC_WRONG_INPUT && says("room for 1 outputs"));
  input.dtype = 99;
  assert(fastexec_run(program, &input, 1, outputs, 2) == FASTEXEC_WRONG_DTYPE);
  input.dtype = FASTEXEC_FLOAT32;

  /* Each output is the next input. From 0 they go to 1, then to -1, to 0 again: through both sides of a branch. */
  long before = 0;
  for (int step = 0; step < 30; ++step) {
    if (step == 2) before = allocations;
    assert(fastexec_run(program, &input, 1, outputs, 2) == FASTEXEC_OK);
    assert(((float*)outputs[0].data)[64 * 256 - 1] == (step + 2) % 3 - 1 && *(int64_t*)outputs[1].data == step + 1);
    input = outputs[0];
  }
  assert(before > 0 && allocations == before);
  fastexec_reset(program);
  assert(fastexec_run(program, &input, 1, outputs, 2) == FASTEXEC_OK && *(int64_t*)outputs[1].data == 1);
  fastexec_free(program);
  fastexec_free(NULL);
  puts("done");
  return 0;
}
