/* AVX-512 and AVX-VNNI as SIMDe emulates them, the few instructions that it lacks, and AMX. */
#ifdef MOE_IN_SIMDE
#include_next <immintrin.h>
#else
#define MOE_IN_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include "tiles.h"

#define SIXTEEN(type) type __attribute__((vector_size(16 * sizeof(type))))
#define CONVERT(x, from, to) __builtin_convertvector((SIXTEEN(from))(x), SIXTEEN(to))

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(x) CONVERT(x, _Float16, float)
#define _mm512_cvtps_ph(x, rounding) ((__m256i)CONVERT(x, float, _Float16))
#define _mm512_cvtepi32_epi16(x) ((__m256i)CONVERT(x, int, unsigned short))
#define _mm512_cvtepu8_epi32(x) ((__m512i)CONVERT(x, unsigned char, int))
#define _mm512_cvtepu16_epi32(x) ((__m512i)CONVERT(x, unsigned short, int))
#define _mm512_testn_epi16_mask(a, b) (~_mm512_test_epi16_mask(a, b))
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif
