/* Stands in for NVIDIA's library, behind the real binding. It has two GPUs: the first answers everything, and the
   second refuses what MIG and WSL refuse. The pid in the file that NVML_PID_FILE names is on the first. */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef struct { int index; } Device;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

static Device devices[] = {{0}, {1}};

#define FIRST_ONLY(statement) if (device->index) return NOT_SUPPORTED; statement; return OK

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "refused"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "GPU-%s", device->index ? "bbbb-1111" : "aaaa-0000");
    return OK;
}
int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "Stand-in %d", device->index);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) { *major = 9; *minor = 0; return OK; }
/* Only the older form, as an older driver has. */
int nvmlDeviceGetMemoryInfo(Device *device, u64 *memory) {
    memory[0] = 80ULL << 30;
    memory[2] = (device->index ? 7ULL : 31ULL) << 30;
    memory[1] = memory[0] - memory[2];
    return OK;
}
int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *degrees) { *degrees = 61 + device->index; return OK; }
int nvmlDeviceGetUtilizationRates(Device *device, unsigned *rates) { FIRST_ONLY(rates[0] = 94); }
int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) { FIRST_ONLY(*milliwatts = 412500); }
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) { FIRST_ONLY(*milliwatts = 700000); }
int nvmlDeviceGetCurrentClocksEventReasons(Device *device, u64 *reasons) { FIRST_ONLY(*reasons = 0x1 | 0x40); }

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    if (device->index) return NOT_SUPPORTED;
    const char *path = getenv("NVML_PID_FILE");
    FILE *file = path ? fopen(path, "r") : NULL;
    unsigned pid, room = *count;
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = (Process){pid, 1 << 30, 0, 0};
    return OK;
}
