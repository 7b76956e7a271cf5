/* A control loop in C that runs an exported policy: it swings a pendulum to the top and holds it there.
 * examples/pendulum.py trains the policy, and builds and runs this.
 */

#include <fastexec.h>
#include <math.h>
#include <stdio.h>

#define STEP_SECONDS 0.05f

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s POLICY\n", argv[0]);
    return 2;
  }
  fastexec_program* policy = fastexec_load(argv[1], NULL);
  if (!policy) {
    fprintf(stderr, "%s\n", fastexec_last_error());
    return 1;
  }
  printf("policy %s\n", fastexec_describe(policy));

  float angle = 2.0f, speed = 0.0f; /* the angle is 0 at the top */
  float observation[3];
  const fastexec_tensor input = {observation, FASTEXEC_FLOAT32, 1, {3}};
  fastexec_tensor output;
  for (int step = 0; step < 200; ++step) {
    observation[0] = cosf(angle);
    observation[1] = sinf(angle);
    observation[2] = speed;
    if (fastexec_run(policy, &input, 1, &output, 1) != FASTEXEC_OK) {
      fprintf(stderr, "%s\n", fastexec_last_error());
      fastexec_free(policy);
      return 1;
    }
    const float torque = *(const float*)output.data;
    speed += STEP_SECONDS * (10 * sinf(angle) + torque);
    angle += STEP_SECONDS * speed;
  }
  printf("after 10 seconds in C, the angle is %.4f\n", angle);
  fastexec_free(policy);
  return 0;
}
