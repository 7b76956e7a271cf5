/* run_file FILE THREADS: runs an exported file on the inputs' bytes from stdin, and writes the outputs' to stdout.
 *
 * Each input comes as a fastexec_tensor, and then its data.
 */

#include <stdio.h>
#include <stdlib.h>

#include "fastexec.h"

enum { MOST_TENSORS = 16 };

static size_t bytes_of(const fastexec_tensor* tensor) {
  static const size_t sizes[] = {1, 8, 4, 8, 2, 2, 4, 2, 1, 1};
  size_t bytes = sizes[tensor->dtype];
  for (int dim = 0; dim < tensor->rank; ++dim) bytes *= tensor->sizes[dim];
  return bytes;
}

static int fail(const char* cause) { return fprintf(stderr, "%s\n", cause), 1; }

int main(int count, char** arguments) {
  if (count != 3) return fail("expected a file and a number of threads");
  const fastexec_options options = {atoi(arguments[2]), 0};
  fastexec_program* program = fastexec_load(arguments[1], &options);
  if (!program) return fail(fastexec_last_error());
  fastexec_tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
  const int input_count = fastexec_input_count(program), output_count = fastexec_output_count(program);
  if (input_count > MOST_TENSORS || output_count > MOST_TENSORS) return fail("there are too many tensors");
  for (fastexec_tensor* input = inputs; input < inputs + input_count; ++input) {
    if (!fread(input, sizeof *input, 1, stdin)) return fail("an input is missing");
    input->data = malloc(bytes_of(input));
    if (!fread(input->data, bytes_of(input), 1, stdin)) return fail("an input is cut short");
  }
  if (fastexec_run(program, inputs, input_count, outputs, output_count)) return fail(fastexec_last_error());
  for (int at = 0; at < output_count; ++at) fwrite(outputs[at].data, bytes_of(&outputs[at]), 1, stdout);
  fastexec_free(program);
  return 0;
}
