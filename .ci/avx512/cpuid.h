/* The processor claims all that immintrin.h emulates. */
#include_next <cpuid.h>

#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) (*(eax) = *(edx) = ~0U)

/* And Linux grants the tile registers. */
#include <unistd.h>
#define syscall(...) 0
