/* As much of libcuda as starts and lists GPUs. Error codes and texts are those of cuda.h.
 *
 *   cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o libcuda.so.1 cuda.c
 */
#include "machine.h"

enum { OK = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_READY = 802, DRIVER_MISMATCH = 803 };

static Gpu *visible[MAX_GPUS];
static int count, started = ABSENT;

/* CUDA ignores all that follows an entry which it does not know. A lost GPU is taken to get no number. */
static void choose(void)
{
    Gpu *present[MAX_GPUS];
    int known = 0;
    for (Gpu *gpu = sim.gpus; gpu < sim.gpus + sim.count; gpu++)
        if (!gpu->lost && !gpu->hidden) present[known++] = gpu;
    char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    if (!wanted) {
        /* Beside an instance of MIG, it lists whole GPUs only if they are named (NVIDIA's MIG user guide). */
        for (int i = 0; i < known; i++)
            if (present[i]->mig == 1) { visible[count++] = present[i]; return; }
        memcpy(visible, present, known * sizeof *present);
        count = known;
        return;
    }
    for (char *entry = strtok(strdup(wanted), ","); entry; entry = strtok(NULL, ",")) {
        int index = *entry >= '0' && *entry <= '9' ? atoi(entry) : known;
        for (int i = 0; i < known; i++)
            if (!strcmp(present[i]->uuid, entry)) index = i;
        if (index >= known) return;
        visible[count++] = present[index];
    }
}

static int start(void)
{
    REQUIRE(!load(), NO_DEVICE);
    sleep(sim.init_seconds);
    REQUIRE(!sim.cuda_error, sim.cuda_error);
    choose();
    for (int i = 0; i < count; i++)
        REQUIRE(!visible[i]->fabric_state || (visible[i]->fabric_state == 3 && !visible[i]->fabric_status), NOT_READY);
    return count ? OK : NO_DEVICE;
}

/* A process keeps its first result. */
int cuInit(unsigned flags) { (void)flags; return started = started == ABSENT ? start() : started; }
int cuDriverGetVersion(int *out) { if (started == ABSENT) load(); *out = sim.cuda; return OK; }
int cuDeviceGetCount(int *out) { REQUIRE(started == OK, NOT_INITIALIZED); *out = count; return OK; }
int cuDeviceGet(int *out, int ordinal) { REQUIRE(ordinal < count, INVALID_DEVICE); *out = ordinal; return OK; }

int cuDeviceGetUuid(unsigned char *out, int device)
{
    REQUIRE(device < count, INVALID_DEVICE);
    const char *text = visible[device]->uuid + strlen("GPU");
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", out + i);
    }
    return OK;
}

int cuGetErrorString(int error, const char **out)
{
    *out = error == NO_DEVICE ? "no CUDA-capable device is detected" :
           error == NOT_READY ? "system not yet initialized" :
           error == DRIVER_MISMATCH ? "system has unsupported display driver / cuda driver combination" :
           "unknown error";
    return OK;
}

/* vLLM's kernels do not load without these names. */
#define ABSENT_CALL(name) int name(void) { return NO_DEVICE; }
ABSENT_CALL(cuCtxGetCurrent) ABSENT_CALL(cuCtxSetCurrent) ABSENT_CALL(cuDeviceGetAttribute)
ABSENT_CALL(cuDevicePrimaryCtxRetain) ABSENT_CALL(cuGetProcAddress_v2) ABSENT_CALL(cuMemAddressFree)
ABSENT_CALL(cuMemAddressReserve) ABSENT_CALL(cuMemCreate) ABSENT_CALL(cuMemGetAllocationGranularity)
ABSENT_CALL(cuMemMap) ABSENT_CALL(cuMemRelease) ABSENT_CALL(cuMemSetAccess) ABSENT_CALL(cuMemUnmap)
ABSENT_CALL(cuPointerGetAttribute) ABSENT_CALL(cuTensorMapEncodeTiled)
