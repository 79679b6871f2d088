// Calls the functions of a shared library for `emulated.py`, which runs this program under an emulator.
// Each call comes with all the memory that it uses, and that memory goes back with the result.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static _Alignas(64) char memory[64 << 20];

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    char *base = memory;
    fwrite(&base, sizeof base, 1, stdout);
    struct {
        char name[16];
        int64_t size, arguments[8];
    } call;
    while (fflush(stdout), fread(&call, sizeof call, 1, stdin)) {
        if (call.size > sizeof memory || fread(memory, 1, call.size, stdin) < call.size) return 1;
        int64_t *a = call.arguments;
        int64_t result = ((Function *)dlsym(library, call.name))(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
        fwrite(&result, sizeof result, 1, stdout);
        fwrite(memory, 1, call.size, stdout);
    }
    return 0;
}
