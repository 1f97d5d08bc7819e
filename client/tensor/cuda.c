/* The few calls of CUDA's driver API that copies need, declared here so that building takes no
 * toolkit. Work runs in the primary context of the pointer's device, which is the one that the
 * runtime API, PyTorch and JAX use. The caller's current context is left as it was. */
#include "client/tensor/cuda.h"

#include "proto/buffer.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

#define DRIVER_NAME "libcuda.so.1"
#define POINTER_ATTRIBUTE_DEVICE_ORDINAL 9
#define HOST_REGISTER_PORTABLE 1
#define STREAM_NON_BLOCKING 1

/* Each gives 0 or a CUresult. Contexts and streams are pointers, devices are ints. */
static struct {
	int (*init)(unsigned flags);
	int (*error_string)(int result, const char **text);
	int (*pointer_attribute)(void *value, int attribute, unsigned long long pointer);
	int (*device_get)(int *device, int ordinal);
	int (*primary_retain)(void **context, int device);
	int (*primary_release)(int device);
	int (*context_push)(void *context);
	int (*context_pop)(void **context);
	int (*to_host)(void *host, unsigned long long device, size_t size, void *stream);
	int (*to_device)(unsigned long long device, const void *host, size_t size, void *stream);
	int (*synchronize)(void *stream);
	int (*stream_create)(void **stream, unsigned flags);
	int (*stream_destroy)(void *stream);
	int (*host_register)(void *host, size_t size, unsigned flags);
	int (*host_unregister)(void *host);
} driver;

static const struct {
	const char *name;
	void *function;
} symbols[] = {
	{ "cuInit", &driver.init },
	{ "cuGetErrorString", &driver.error_string },
	{ "cuPointerGetAttribute", &driver.pointer_attribute },
	{ "cuDeviceGet", &driver.device_get },
	{ "cuDevicePrimaryCtxRetain", &driver.primary_retain },
	{ "cuDevicePrimaryCtxRelease_v2", &driver.primary_release },
	{ "cuCtxPushCurrent_v2", &driver.context_push },
	{ "cuCtxPopCurrent_v2", &driver.context_pop },
	{ "cuMemcpyDtoHAsync_v2", &driver.to_host },
	{ "cuMemcpyHtoDAsync_v2", &driver.to_device },
	{ "cuStreamSynchronize", &driver.synchronize },
	{ "cuStreamCreate", &driver.stream_create },
	{ "cuStreamDestroy_v2", &driver.stream_destroy },
	{ "cuMemHostRegister_v2", &driver.host_register },
	{ "cuMemHostUnregister", &driver.host_unregister },
};

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static struct error load_error;

/* A stream with copies in it. The NULL stream is a different one on each device. */
struct queue {
	int ordinal;
	void *stream;
};

enum action {
	TO_HOST,
	TO_HOST_ASIDE,
	TO_DEVICE,
	ONLY_WAIT,
};

static int check(int result, const char *action, struct error *err)
{
	if (result == 0)
		return 0;
	const char *text = NULL;
	driver.error_string(result, &text);
	return error_set(err, -EIO, "CUDA: cannot %s: %s (error %d)", action,
			 text ? text : "unknown error", result);
}

static void load(void)
{
	void *library = dlopen(DRIVER_NAME, RTLD_NOW | RTLD_LOCAL);
	for (size_t i = 0; i < sizeof(symbols) / sizeof(*symbols); i++) {
		void *function = library ? dlsym(library, symbols[i].name) : NULL;
		if (!function) {
			error_format(
				&load_error, ERROR_UNSUPPORTED,
				"a tensor is marked as CUDA memory, but there is no driver for "
				"CUDA 11 or later: %s",
				dlerror());
			return;
		}
		memcpy(symbols[i].function, &function, sizeof(function));
	}
	check(driver.init(0), "start the driver", &load_error);
}

static int device_of(const void *pointer, int *ordinal, struct error *err)
{
	pthread_once(&load_once, load);
	if (load_error.code < 0) {
		*err = load_error;
		return error_code(err);
	}
	int result = driver.pointer_attribute(ordinal, POINTER_ATTRIBUTE_DEVICE_ORDINAL,
					      (uintptr_t)pointer);
	return check(result, "find the device of a tensor that is marked as CUDA memory", err);
}

static int context_retain(int ordinal, void **context)
{
	int device;
	int result = driver.device_get(&device, ordinal);
	return result ? result : driver.primary_retain(context, device);
}

static void context_release(int ordinal)
{
	int device;
	if (driver.device_get(&device, ordinal) == 0)
		driver.primary_release(device);
}

static int context_enter(int ordinal, struct error *err)
{
	void *context = NULL;
	int result = context_retain(ordinal, &context);
	if (result == 0 && (result = driver.context_push(context)) != 0)
		context_release(ordinal);
	return check(result, "use the device's context", err);
}

static void context_leave(int ordinal)
{
	void *context;
	driver.context_pop(&context);
	context_release(ordinal);
}

/* Sets the queue's stream to the one to use, which for TO_HOST_ASIDE is made once for each device.
 */
static int queue_note(struct buffer *queues, struct queue *queue, enum action action,
		      struct error *err)
{
	const struct queue *known = BUFFER_ITEMS(queues, struct queue);
	for (size_t i = 0; i < BUFFER_COUNT(queues, struct queue); i++) {
		if (known[i].ordinal == queue->ordinal &&
		    (action == TO_HOST_ASIDE || known[i].stream == queue->stream)) {
			*queue = known[i];
			return 0;
		}
	}
	int rc = action == TO_HOST_ASIDE
			 ? check(driver.stream_create(&queue->stream, STREAM_NON_BLOCKING),
				 "make a stream", err)
			 : 0;
	if (rc == 0)
		buffer_put(queues, queue, sizeof(*queue));
	return queues->failed ? error_memory(err) : rc;
}

/* `*entered` is the device whose context is current, or -1. */
static int enqueue(const struct cuda_copy *copy, enum action action, int *entered,
		   struct buffer *queues, struct error *err)
{
	int ordinal = 0;
	int rc = device_of(copy->device, &ordinal, err);
	if (rc == 0 && ordinal != *entered) {
		if (*entered >= 0)
			context_leave(*entered);
		rc = context_enter(ordinal, err);
		*entered = rc == 0 ? ordinal : -1;
	}
	struct queue queue = { ordinal, copy->stream };
	if (rc == 0)
		rc = queue_note(queues, &queue, action, err);
	if (rc < 0 || action == ONLY_WAIT)
		return rc;

	uintptr_t device = (uintptr_t)copy->device;
	if (action != TO_DEVICE)
		return check(driver.to_host(copy->host, device, copy->size_bytes, queue.stream),
			     "copy from the device", err);
	return check(driver.to_device(device, copy->host, copy->size_bytes, queue.stream),
		     "copy to the device", err);
}

static int queue_drain(struct queue queue, enum action action, struct error *err)
{
	int rc = context_enter(queue.ordinal, err);
	if (rc < 0)
		return rc;
	rc = check(driver.synchronize(queue.stream), "finish the stream's work", err);
	if (action == TO_HOST_ASIDE)
		driver.stream_destroy(queue.stream);
	context_leave(queue.ordinal);
	return rc;
}

static int copy_all(const struct cuda_copy *copies, size_t count, enum action action,
		    struct error *err)
{
	struct buffer queues = { 0 };
	int rc = 0, entered = -1;
	for (size_t i = 0; rc == 0 && i < count; i++)
		if (copies[i].size_bytes)
			rc = enqueue(&copies[i], action, &entered, &queues, err);
	if (entered >= 0)
		context_leave(entered);

	/* Wait even after a failure, since the caller is about to reuse or unmap the host memory.
	 */
	for (size_t i = 0; i < BUFFER_COUNT(&queues, struct queue); i++) {
		struct error later;
		int drained = queue_drain(BUFFER_ITEMS(&queues, struct queue)[i], action,
					  rc == 0 ? err : &later);
		if (rc == 0)
			rc = drained;
	}
	buffer_free(&queues);
	return rc;
}

int cuda_copy_to_host(const struct cuda_copy *copies, size_t count, struct error *err)
{
	return copy_all(copies, count, TO_HOST, err);
}

int cuda_copy_to_device(const struct cuda_copy *copies, size_t count, struct error *err)
{
	return copy_all(copies, count, TO_DEVICE, err);
}

int cuda_await_streams(const struct cuda_copy *copies, size_t count, struct error *err)
{
	return copy_all(copies, count, ONLY_WAIT, err);
}

int cuda_copy_aside(const struct cuda_copy *copies, size_t count, struct error *err)
{
	return copy_all(copies, count, TO_HOST_ASIDE, err);
}

void cuda_pin(struct cuda_pin *pin, void *host, size_t size_bytes, const void *device)
{
	struct error ignored;
	if (pin->tried || device_of(device, &pin->ordinal, &ignored) < 0 ||
	    context_enter(pin->ordinal, &ignored) < 0)
		return;
	pin->tried = true;

	/* A registration dies with its context, so the pin keeps a reference of its own. */
	void *context;
	if (context_retain(pin->ordinal, &context) == 0) {
		if (driver.host_register(host, size_bytes, HOST_REGISTER_PORTABLE) == 0)
			pin->host = host;
		else
			context_release(pin->ordinal);
	}
	context_leave(pin->ordinal);
}

void cuda_unpin(struct cuda_pin *pin)
{
	/* At exit the driver may have gone first, and taken the registration with it. */
	struct error ignored;
	if (pin->host && context_enter(pin->ordinal, &ignored) == 0) {
		driver.host_unregister(pin->host);
		context_leave(pin->ordinal);
		context_release(pin->ordinal);
	}
	*pin = (struct cuda_pin){ 0 };
}
