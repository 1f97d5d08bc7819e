/* A small trainer that checkpoints through libckpt. Kill it at any moment and run it again: it goes
 * on from its last checkpoint and ends with the same weights. It is both C and C++.
 *
 *   cc trainer.c $(pkg-config --cflags --libs ckpt) -o trainer
 *   ./trainer 300 && ./trainer 600 && ckpt ls example */
#include <ckpt.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RUN "example"
#define ROWS 256
#define COLUMNS 128
#define SAVE_EVERY 100

static float weights[ROWS][COLUMNS], momentum[ROWS][COLUMNS];

static void check(int rc)
{
	if (rc < 0) {
		fprintf(stderr, "example: %s\n", ckpt_last_error());
		exit(EXIT_FAILURE);
	}
}

/* One description serves to save an array and to restore into it. */
static struct ckpt_tensor matrix(float values[ROWS][COLUMNS])
{
	static const int64_t shape[] = { ROWS, COLUMNS };
	struct ckpt_tensor tensor;
	memset(&tensor, 0, sizeof(tensor));
	tensor.size = sizeof(tensor);
	tensor.dtype = "float32";
	tensor.dims = 2;
	tensor.shape = shape;
	tensor.data = values;
	return tensor;
}

/* Gives the first step that is still to do. */
static int64_t resume(ckpt_client *client)
{
	ckpt_checkpoint *checkpoint;
	struct ckpt_open_options resuming = { .size = sizeof(resuming), .unthinned = true };
	int rc = ckpt_open(client, RUN, "latest", &resuming, &checkpoint);
	if (rc == CKPT_NOT_FOUND)
		return 1;
	check(rc);

	struct ckpt_tensor w = matrix(weights), m = matrix(momentum);
	check(ckpt_read_tensor(checkpoint, "model.weights", &w));
	check(ckpt_read_tensor(checkpoint, "optimizer.momentum", &m));
	int64_t step = ckpt_checkpoint_info(checkpoint)->step;
	ckpt_close(checkpoint);
	printf("resumed from step %lld\n", (long long)step);
	return step + 1;
}

/* A state points at the arrays, so it is built once and saved many times. A mistake made here is
 * reported by the first call that uses the state. */
static ckpt_state *describe(void)
{
	struct ckpt_tensor w = matrix(weights), m = matrix(momentum);
	ckpt_state *state = ckpt_state_new();
	ckpt_node *model = ckpt_add_dict(state, NULL, "model");
	ckpt_add_tensor(state, model, "weights", &w);
	ckpt_node *optimizer = ckpt_add_dict(state, NULL, "optimizer");
	ckpt_add_string(state, optimizer, "kind", "sgd");
	ckpt_add_tensor(state, optimizer, "momentum", &m);
	return state;
}

/* Returns after one memory copy; the daemon does the rest while training goes on. */
static void save(ckpt_client *client, ckpt_state *state, int64_t step, double loss)
{
	struct ckpt_metric metric = { "loss", loss };
	struct ckpt_pair keep = { "keep-last", "3" };
	struct ckpt_save_options options;
	memset(&options, 0, sizeof(options));
	options.size = sizeof(options);
	options.metrics = &metric;
	options.metric_count = 1;
	options.policy = &keep;
	options.policy_count = 1;
	check(ckpt_save_start(client, RUN, step, state, &options, NULL));
	printf("step %lld: loss %g\n", (long long)step, loss);
}

static double train_step(void)
{
	double loss = 0;
	for (int row = 0; row < ROWS; row++) {
		for (int column = 0; column < COLUMNS; column++) {
			float error = weights[row][column] - (float)(row - column) / ROWS;
			momentum[row][column] = 0.9F * momentum[row][column] + error;
			weights[row][column] -= 0.001F * momentum[row][column];
			loss += error * error;
		}
	}
	return loss / (ROWS * COLUMNS);
}

int main(int argc, char **argv)
{
	int64_t steps = argc > 1 ? atoll(argv[1]) : 500;
	ckpt_client *client;
	check(ckpt_client_open(NULL, &client));
	ckpt_state *state = describe();

	for (int64_t step = resume(client); step <= steps; step++) {
		double loss = train_step();
		if (step % SAVE_EVERY == 0)
			save(client, state, step, loss);
	}

	check(ckpt_client_wait(client, CKPT_FOREVER));
	ckpt_state_free(state);
	ckpt_client_close(client);
	return EXIT_SUCCESS;
}
