/* Stands in for NVIDIA's library, behind the real binding. It has two GPUs: the first answers everything, and the
   second refuses what MIG and WSL refuse. The pid in the file that NVML_PID_FILE names is on the first.

   These numbers, in the environment, change the first:
     NVML_USED_MIB, NVML_LOAD  its readings
     NVML_DISPLAY              1: a monitor is attached
     NVML_DRAWING_MIB          a desktop's process can be seen, and holds that much; -1 if the driver does not say
     NVML_SLICES               it is in MIG mode, with up to two slices of 10 GiB, in the first and third places
     NVML_VIRTUAL              its virtualisation mode

   NVML_GPUS=N gives instead up to eight that answer everything. Each is idle, unless the file that NVML_CARDS_FILE names,
   which is read at every call, has a line for it: index, load, MiB used, degrees, throttle reasons, pid (0 for none) and
   the MiB of that pid. Power and the clock follow from those. */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { DESKTOP_PID = 77 };
typedef unsigned long long u64;
typedef struct { int index, instance; } Device; /* Only a slice has an instance. */
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;

static Device devices[] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}, slices[] = {{0, 7}, {0, 9}};

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static int is_sliced(Device *device) { return !device->index && !device->instance && getenv("NVML_SLICES"); }

typedef struct { int index, load, used_mib, degrees, reasons, pid, pid_mib; } Card;

static int fleet(void) { return setting("NVML_GPUS", 0); }

static Card card(Device *device) {
    if (!fleet()) {
        long used = device->instance ? device->instance : device->index ? 7 << 10 : setting("NVML_USED_MIB", 31 << 10);
        return (Card){device->index, setting("NVML_LOAD", 94), used, 61 + device->index, 0x1 | 0x40};
    }
    Card found = {device->index, 0, 4, 31 + device->index, 0x1}, c;
    FILE *file = getenv("NVML_CARDS_FILE") ? fopen(getenv("NVML_CARDS_FILE"), "r") : NULL;
    while (file && fscanf(file, "%d%d%d%d%d%d%d", &c.index, &c.load, &c.used_mib, &c.degrees, &c.reasons, &c.pid, &c.pid_mib) == 7)
        if (c.index == device->index) found = c;
    if (file) fclose(file);
    return found;
}

#define FIRST_ONLY(statement) if (!fleet() && (device->index || device->instance)) return NOT_SUPPORTED; statement; return OK

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "refused"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = fleet() ? fleet() : 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    if (device->instance) snprintf(text, size, "MIG-cccc-%d", device->instance);
    else snprintf(text, size, "GPU-%04x-%04d", device->index < 6 ? 0xaaaa + 0x1111 * device->index : 0, 1111 * device->index);
    return OK;
}
int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "Stand-in %d%s", device->index, device->instance ? " MIG 1g.10gb" : "");
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    if (device->instance) return NOT_SUPPORTED;
    *major = 9;
    *minor = 0;
    return OK;
}
/* Only the older form, as an older driver has. */
int nvmlDeviceGetMemoryInfo(Device *device, u64 *memory) {
    if (is_sliced(device)) return NO_PERMISSION;
    memory[0] = (device->instance ? 10ULL : 80ULL) << 30;
    memory[2] = (u64)card(device).used_mib << 20;
    memory[1] = memory[0] - memory[2];
    return OK;
}
int nvmlDeviceGetTemperature(Device *device, unsigned sensor, unsigned *degrees) {
    if (device->instance) return NOT_SUPPORTED;
    *degrees = card(device).degrees;
    return OK;
}
int nvmlDeviceGetUtilizationRates(Device *device, unsigned *rates) { FIRST_ONLY(rates[0] = card(device).load); }
int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) { FIRST_ONLY(*milliwatts = fleet() ? 70000 + 5900 * card(device).load : 412500); }
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) { FIRST_ONLY(*milliwatts = 700000); }
int nvmlDeviceGetCurrentClocksEventReasons(Device *device, u64 *reasons) { FIRST_ONLY(*reasons = card(device).reasons); }
int nvmlDeviceGetClockInfo(Device *device, int kind, unsigned *mhz) { FIRST_ONLY(*mhz = card(device).reasons & 0x40 ? 1110 : 1980); }
int nvmlDeviceGetMaxClockInfo(Device *device, int kind, unsigned *mhz) { FIRST_ONLY(*mhz = 1980); }
int nvmlDeviceGetDisplayActive(Device *device, unsigned *active) { FIRST_ONLY(*active = setting("NVML_DISPLAY", 0)); }
int nvmlDeviceGetVirtualizationMode(Device *device, unsigned *mode) { FIRST_ONLY(*mode = setting("NVML_VIRTUAL", 0)); }

int nvmlDeviceGetMigMode(Device *device, unsigned *now, unsigned *next) { FIRST_ONLY(*now = *next = is_sliced(device)); }
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { FIRST_ONLY(*count = 7); }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned place, Device **slice) {
    if (place % 2 || place / 2 >= setting("NVML_SLICES", 0)) return NOT_FOUND;
    *slice = &slices[place / 2];
    return OK;
}
int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) { *id = device->instance; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *device, unsigned *id) { *id = 0; return OK; }

static int list(int is_there, Process process, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = is_there;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = process;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    Card own = card(device);
    if (fleet()) return list(own.pid != 0, (Process){own.pid, (u64)own.pid_mib << 20, 0, 0}, count, processes);
    if (device->index) return NOT_SUPPORTED;
    const char *path = getenv("NVML_PID_FILE");
    FILE *file = path ? fopen(path, "r") : NULL;
    unsigned pid = 0;
    int is_there = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    return list(is_there, (Process){pid, 1 << 30, 0, 0}, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    if (device->index) return NOT_SUPPORTED;
    long held = setting("NVML_DRAWING_MIB", 0);
    return list(held != 0, (Process){DESKTOP_PID, held < 0 ? -1ULL : (u64)held << 20, 0, 0}, count, processes);
}
