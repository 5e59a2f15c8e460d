// Asks the CUDA driver for its version and its devices' limits, and whether it will load a cubin.
//
// It opens the driver at run time and is called through ctypes, so it builds with no CUDA toolkit or Python headers.
// Each function returns 0, or else writes what went wrong to `fault`. jax_hopper/toolchain/driver.py mirrors the types.

#include <dlfcn.h>
#include <stdio.h>

enum { TEXT_BYTES = 256 };

typedef struct {
  char name[TEXT_BYTES];
  int major, minor, multiprocessors, shared_memory, threads, grid_x, grid_y, grid_z;
} Device;

typedef struct {
  void *library;
  char *fault;
} Driver;

// The driver's numbers for what a device can be asked.
enum {
  THREADS = 1,
  GRID_X = 5,
  GRID_Y = 6,
  GRID_Z = 7,
  MULTIPROCESSORS = 16,
  MAJOR = 75,
  MINOR = 76,
  SHARED_MEMORY = 97,
};

// The types of the driver's functions. Contexts, modules and kernels are opaque pointers.
typedef int (*cuGetErrorString)(int status, const char **text);
typedef int (*cuInit)(unsigned flags);
typedef int (*cuDriverGetVersion)(int *version);
typedef int (*cuDeviceGetCount)(int *count);
typedef int (*cuDeviceGet)(int *device, int ordinal);
typedef int (*cuDeviceGetName)(char *name, int bytes, int device);
typedef int (*cuDeviceGetAttribute)(int *value, int attribute, int device);
typedef int (*cuDevicePrimaryCtxRetain)(void **context, int device);
typedef int (*cuDevicePrimaryCtxRelease_v2)(int device);
typedef int (*cuCtxPushCurrent_v2)(void *context);
typedef int (*cuCtxPopCurrent_v2)(void **context);
typedef int (*cuModuleLoadData)(void **module, const void *image);
typedef int (*cuModuleGetFunction)(void **kernel, void *module, const char *name);
typedef int (*cuModuleUnload)(void *module);

// Keeps the first fault, which those of cleaning up would hide.
static int fail(Driver driver, const char *what, const char *why) {
  if (!driver.fault[0]) snprintf(driver.fault, TEXT_BYTES, "%s: %s", what, why);
  return 1;
}

static int check(Driver driver, const char *call, int status) {
  if (!status) return 0;
  char number[32];
  snprintf(number, sizeof number, "error %d", status);
  const char *text = NULL;
  cuGetErrorString describe = (cuGetErrorString)dlsym(driver.library, "cuGetErrorString");
  return fail(driver, call, describe && !describe(status, &text) && text ? text : number);
}

#define CALL(driver, name, ...)                                                                           \
  (dlsym(driver.library, #name) ? check(driver, #name, ((name)dlsym(driver.library, #name))(__VA_ARGS__)) \
                                : fail(driver, #name, "the driver has no such function"))

// It is never closed, since a driver that has started cannot be unloaded.
static Driver open_driver(const char *library, char *fault) {
  Driver driver = {dlopen(library, RTLD_NOW | RTLD_LOCAL), fault};
  fault[0] = '\0';
  if (!driver.library) fail(driver, "dlopen", dlerror());
  return driver;
}

int probe_version(const char *library, int *version, char *fault) {
  Driver driver = open_driver(library, fault);
  return !driver.library || CALL(driver, cuDriverGetVersion, version);
}

int probe_count(const char *library, int *count, char *fault) {
  Driver driver = open_driver(library, fault);
  return !driver.library || CALL(driver, cuInit, 0) || CALL(driver, cuDeviceGetCount, count);
}

int probe_device(const char *library, int ordinal, Device *found, char *fault) {
  Driver driver = open_driver(library, fault);
  int device = 0;
  if (!driver.library || CALL(driver, cuInit, 0) || CALL(driver, cuDeviceGet, &device, ordinal)) return 1;
  return CALL(driver, cuDeviceGetName, found->name, TEXT_BYTES, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->major, MAJOR, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->minor, MINOR, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->multiprocessors, MULTIPROCESSORS, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->shared_memory, SHARED_MEMORY, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->threads, THREADS, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->grid_x, GRID_X, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->grid_y, GRID_Y, device) ||
         CALL(driver, cuDeviceGetAttribute, &found->grid_z, GRID_Z, device);
}

// Asks for the kernel too, since a driver that loads lazily judges nothing until then.
static int load(Driver driver, const void *cubin, const char *kernel_name) {
  void *module = NULL, *kernel = NULL;
  if (CALL(driver, cuModuleLoadData, &module, cubin)) return 1;
  int failed = CALL(driver, cuModuleGetFunction, &kernel, module, kernel_name);
  return CALL(driver, cuModuleUnload, module) || failed;
}

// Leaves the thread's current context, and the device's, as it found them.
int probe_load(const char *library, int ordinal, const void *cubin, const char *kernel_name, char *fault) {
  Driver driver = open_driver(library, fault);
  int device = 0;
  void *context = NULL;
  if (!driver.library || CALL(driver, cuInit, 0) || CALL(driver, cuDeviceGet, &device, ordinal)) return 1;
  if (CALL(driver, cuDevicePrimaryCtxRetain, &context, device)) return 1;
  int failed = CALL(driver, cuCtxPushCurrent_v2, context);
  if (!failed) {
    failed = load(driver, cubin, kernel_name);
    failed |= CALL(driver, cuCtxPopCurrent_v2, &context);
  }
  return CALL(driver, cuDevicePrimaryCtxRelease_v2, device) || failed;
}
