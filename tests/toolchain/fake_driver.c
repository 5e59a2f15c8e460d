// Stands in for libcuda: as much of it as the probe calls, with a state that tests set and read.

#include <stdio.h>
#include <string.h>

struct {
  int version, devices;
  int refuses;  // 1: a cubin as it is loaded. 2: only when its kernel is asked for.
  int held;     // Contexts and modules that have not been given back.
  int loads;
} fake = {13000, 2, 0, 0, 0};

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NO_BINARY = 209 };

int cuGetErrorString(int status, const char **text) {
  *text = status == NO_DEVICE       ? "no CUDA-capable device is detected"
          : status == INVALID_IMAGE ? "device kernel image is invalid"
          : status == NO_BINARY     ? "no kernel image is available for execution on the device"
                                    : NULL;
  return *text ? 0 : INVALID_VALUE;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : fake.devices ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = fake.version, 0; }
int cuDeviceGetCount(int *count) { return *count = fake.devices, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, ordinal < fake.devices ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int bytes, int device) { return snprintf(name, bytes, "Fake %d", device), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  const int known[][2] = {{1, 1024},          {5, 2147483647}, {6, 65535}, {7, 65534},
                          {16, 132 - device}, {75, 9},         {76, 0},    {97, 232448}};
  for (size_t row = 0; row < sizeof known / sizeof *known; row++)
    if (known[row][0] == attribute) return *value = known[row][1], 0;
  return INVALID_VALUE;
}

static int take(void **handle) { return *handle = &fake, fake.held++, 0; }
static int give_back(const void *handle) { return fake.held--, handle == &fake ? 0 : INVALID_VALUE; }

int cuDevicePrimaryCtxRetain(void **context, int device) { return device < 0 ? INVALID_DEVICE : take(context); }
int cuDevicePrimaryCtxRelease_v2(int device) { return device < 0 ? INVALID_DEVICE : give_back(&fake); }
int cuCtxPushCurrent_v2(void *context) { return context == &fake ? take(&context) : INVALID_VALUE; }
int cuCtxPopCurrent_v2(void **context) { return give_back(*context = &fake); }
int cuModuleUnload(void *module) { return give_back(module); }

// As a real one, a driver for CUDA 12 does not know version 8 of the ELF ABI, which CUDA 13 writes.
int cuModuleLoadData(void **module, const char *image) {
  fake.loads++;
  int is_known = !memcmp(image, "\177ELF", 4) && (image[8] < 8 || fake.version >= 13000);
  return is_known && fake.refuses != 1 ? take(module) : INVALID_IMAGE;
}

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
  return *kernel = module, fake.refuses == 2 || !*name ? NO_BINARY : 0;
}
