/* A simulated machine, read from SIMNVML_FILE (default /etc/simnvml.txt). README.md has the format. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef unsigned long long u64;

enum { MAX_GPUS = 64, MAX_PROCESSES = 32, TEXT = 96, ABSENT = -1, COMPUTES = 1, DRAWS = 2 };
enum { FILE_MISSING = 9, FILE_BAD = 999 }; /* as NVML's errors */

typedef struct { unsigned pid; long long used_mib; int kinds; char name[TEXT]; } Process;
typedef struct {
    char name[TEXT], uuid[TEXT], pci[32], serial[TEXT], vbios[TEXT];
    u64 total_mib, reserved_mib, used_mib;
    long long ecc;
    int major, minor, mig, lost, hidden, compute_mode, persistence, throttle, throttle_once, display, recovery;
    int lanes, max_lanes, nvlinks_up, nvlinks, nvswitch, remap_pending, remap_failed, retirement;
    int fabric_state, fabric_status, fabric_health, error_code;
    int percent, celsius, watts, power_limit, default_limit, mhz, generation, max_generation, replays, ecc_corrected;
    char hang[TEXT], deny[TEXT], error[TEXT];
    unsigned process_count;
    Process processes[MAX_PROCESSES];
} Gpu;

static struct {
    char driver[TEXT];
    int cuda, init_error, init_seconds, cuda_error;
    unsigned count;
    long read;
    Gpu gpus[MAX_GPUS];
} sim;

static int parse_process(Gpu *gpu, const char *line)
{
    Process p;
    char kind[TEXT];
    if (sscanf(line, " %95s %u %lld %95[^\n]", kind, &p.pid, &p.used_mib, p.name) != 4) return 0;
    p.kinds = !strcmp(kind, "process") ? COMPUTES : !strcmp(kind, "graphics") ? DRAWS :
              !strcmp(kind, "mixed") ? COMPUTES | DRAWS : 0;
    if (!p.kinds || gpu->process_count == MAX_PROCESSES) return 0;
    gpu->processes[gpu->process_count++] = p;
    return 1;
}

static int parse_gpu_line(Gpu *gpu, const char *line)
{
    return parse_process(gpu, line) ||
           sscanf(line, " uuid %95s", gpu->uuid) == 1 ||
           sscanf(line, " pci %31s", gpu->pci) == 1 ||
           sscanf(line, " total_mib %llu", &gpu->total_mib) == 1 ||
           sscanf(line, " reserved_mib %llu", &gpu->reserved_mib) == 1 ||
           sscanf(line, " used_mib %llu", &gpu->used_mib) == 1 ||
           sscanf(line, " compute_cap %d.%d", &gpu->major, &gpu->minor) == 2 ||
           sscanf(line, " compute_mode %d", &gpu->compute_mode) == 1 ||
           sscanf(line, " mig %d", &gpu->mig) == 1 ||
           sscanf(line, " ecc_uncorrected %lld", &gpu->ecc) == 1 ||
           sscanf(line, " persistence %d", &gpu->persistence) == 1 ||
           sscanf(line, " display %d", &gpu->display) == 1 ||
           sscanf(line, " recovery %d", &gpu->recovery) == 1 ||
           sscanf(line, " fabric %d %d %d", &gpu->fabric_state, &gpu->fabric_status, &gpu->fabric_health) >= 2 ||
           sscanf(line, " throttle_once %i", &gpu->throttle_once) == 1 ||
           sscanf(line, " throttle %i", &gpu->throttle) == 1 ||
           sscanf(line, " lanes %d of %d", &gpu->lanes, &gpu->max_lanes) == 2 ||
           sscanf(line, " nvlinks %d of %d", &gpu->nvlinks_up, &gpu->nvlinks) == 2 ||
           sscanf(line, " nvswitch %d", &gpu->nvswitch) == 1 ||
           sscanf(line, " remap %d %d", &gpu->remap_pending, &gpu->remap_failed) == 2 ||
           sscanf(line, " retirement %d", &gpu->retirement) == 1 ||
           sscanf(line, " serial %95s", gpu->serial) == 1 ||
           sscanf(line, " vbios %95s", gpu->vbios) == 1 ||
           sscanf(line, " percent %d", &gpu->percent) == 1 ||
           sscanf(line, " celsius %d", &gpu->celsius) == 1 ||
           sscanf(line, " watts %d", &gpu->watts) == 1 ||
           sscanf(line, " power_limit %d of %d", &gpu->power_limit, &gpu->default_limit) == 2 ||
           sscanf(line, " mhz %d", &gpu->mhz) == 1 ||
           sscanf(line, " generation %d of %d", &gpu->generation, &gpu->max_generation) == 2 ||
           sscanf(line, " replays %d", &gpu->replays) == 1 ||
           sscanf(line, " ecc_corrected %d", &gpu->ecc_corrected) == 1 ||
           sscanf(line, " hang %95s", gpu->hang) == 1 ||
           sscanf(line, " deny %95s", gpu->deny) == 1 ||
           sscanf(line, " error %95s %d", gpu->error, &gpu->error_code) == 2 ||
           sscanf(line, " hidden %d", &gpu->hidden) == 1 ||
           sscanf(line, " lost %d", &gpu->lost) == 1;
}

static int parse_line(const char *line)
{
    Gpu gpu = {.mig = ABSENT, .ecc = ABSENT, .persistence = ABSENT, .throttle = ABSENT, .lanes = ABSENT,
               .max_lanes = ABSENT, .remap_pending = ABSENT, .recovery = ABSENT, .retirement = ABSENT,
               .replays = ABSENT};
    char first, word[TEXT];
    if (sscanf(line, " %c", &first) != 1 || first == '#' || sscanf(line, " host %95s", word) == 1) return 1;
    if (sscanf(line, " gpu %95[^\n]", gpu.name) == 1) {
        if (sim.count == MAX_GPUS) return 0;
        sim.gpus[sim.count++] = gpu;
        return 1;
    }
    return sscanf(line, " driver %95s", sim.driver) == 1 || sscanf(line, " cuda %d", &sim.cuda) == 1 ||
           sscanf(line, " cuda_error %d", &sim.cuda_error) == 1 ||
           sscanf(line, " init_error %d", &sim.init_error) == 1 ||
           sscanf(line, " init_seconds %d", &sim.init_seconds) == 1 ||
           (sim.count && parse_gpu_line(&sim.gpus[sim.count - 1], line));
}

static FILE *open_machine(void)
{
    const char *path = getenv("SIMNVML_FILE");
    return fopen(path ? path : "/etc/simnvml.txt", "r");
}

static int load(void)
{
    FILE *file = open_machine();
    char line[512];
    if (!file) return FILE_MISSING;
    memset(&sim, 0, sizeof sim);
    while (fgets(line, sizeof line, file)) {
        if (parse_line(line)) continue;
        fprintf(stderr, "simnvml: bad line: %s", line);
        sim.init_error = FILE_BAD;
        break;
    }
    sim.read = ftell(file);
    fclose(file);
    return sim.init_error;
}

#define REQUIRE(condition, error) do { if (!(condition)) return (error); } while (0)
