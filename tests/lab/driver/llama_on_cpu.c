/* Preloaded into llama.cpp's CPU build, so that it serves where it was given a simulated GPU. */
#include <string.h>

__attribute__((constructor)) static void take_no_device(int count, char **words)
{
    for (int place = 1; place < count; place++)
        if (!strcmp(words[place - 1], "--device") && !strncmp(words[place], "CUDA", 4)) strcpy(words[place], "none");
}
