//! The scanner's loops are written once over `Simd`, and compiled for each instruction set. The widest
//! instruction set that the processor supports is chosen at run time.
#![allow(unsafe_code)]

use wide::u8x16;

use crate::runtime::buffer::load_prefix;

pub trait Simd: Copy {
    /// Bit `i` is set where `chunk[i] == byte`.
    fn match_byte(self, chunk: [u8; 64], byte: u8) -> u64;

    /// Returns the position of the set bit of `mask` that has `rank` set bits below it. That bit must exist.
    #[inline(always)]
    fn select_bit(self, mut mask: u64, rank: u32) -> u32 {
        for _ in 0..rank {
            mask &= mask - 1;
        }
        mask.trailing_zeros()
    }

    /// Parallel bit extract (PEXT): packs the bits of `bits` that `mask` selects into the low bits. `bits` must be a
    /// subset of `mask`.
    #[inline(always)]
    fn extract_bits(self, mut bits: u64, mask: u64) -> u64 {
        let mut extracted_bits = 0;
        while bits != 0 {
            extracted_bits |= 1 << (mask & (bits - 1) & !bits).count_ones();
            bits &= bits - 1;
        }
        extracted_bits
    }
}

/// A loop that is compiled once for each instruction set.
pub trait Kernel {
    type Output;
    fn run(self, simd: impl Simd) -> Self::Output;
}

/// SSE2 on x86-64 and NEON on Arm, which every such processor has.
#[derive(Clone, Copy)]
pub struct Baseline;

impl Simd for Baseline {
    #[inline(always)]
    fn match_byte(self, chunk: [u8; 64], byte: u8) -> u64 {
        let match_lane = |offset: usize| {
            u64::from(u8x16::from_array(load_prefix(&chunk[offset..])).simd_eq(u8x16::splat(byte)).to_bitmask())
        };
        match_lane(0) | match_lane(16) << 16 | match_lane(32) << 32 | match_lane(48) << 48
    }
}

/// An instruction set that this processor supports.
///
/// `run_kernel` is sound only for a supported one. The field is private, so other modules can get a value only from CPU
/// feature detection.
#[derive(Debug, Clone, Copy)]
pub struct InstructionSet(FeatureLevel);

#[derive(Debug, Clone, Copy)]
enum FeatureLevel {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Baseline,
}

impl InstructionSet {
    /// The instruction sets that this processor supports, best first. This is the only constructor of AVX values.
    pub fn detect_supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let avx_levels = {
            use std::arch::is_x86_feature_detected as has_feature;
            let has_avx2 =
                has_feature!("avx2") && has_feature!("bmi1") && has_feature!("bmi2") && has_feature!("popcnt");
            [
                (has_avx2 && has_feature!("avx512bw")).then_some(FeatureLevel::Avx512),
                has_avx2.then_some(FeatureLevel::Avx2),
            ]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let avx_levels: [Option<FeatureLevel>; 0] = [];
        avx_levels.into_iter().flatten().chain([FeatureLevel::Baseline]).map(Self)
    }

    pub fn detect_best() -> Self {
        Self::detect_supported().next().unwrap_or(Self(FeatureLevel::Baseline))
    }
}

/// Runs `work` compiled for the processor's best instruction set. `work` must be marked `#[inline(always)]`.
pub fn with_best_instruction_set<R>(work: impl FnOnce() -> R) -> R {
    struct ClosureKernel<F>(F);
    impl<R, F: FnOnce() -> R> Kernel for ClosureKernel<F> {
        type Output = R;

        #[inline(always)]
        fn run(self, _: impl Simd) -> R {
            self.0()
        }
    }
    run_kernel(InstructionSet::detect_best(), ClosureKernel(work))
}

pub fn run_kernel<K: Kernel>(instruction_set: InstructionSet, kernel: K) -> K::Output {
    match instruction_set.0 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: only `InstructionSet::detect_supported` constructs this level, after it detects the CPU features.
        FeatureLevel::Avx512 => unsafe { x86::with_avx512(kernel) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: only `InstructionSet::detect_supported` constructs this level, after it detects the CPU features.
        FeatureLevel::Avx2 => unsafe { x86::with_avx2(kernel) },
        FeatureLevel::Baseline => kernel.run(Baseline),
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m256i, _mm256_cmpeq_epi8, _mm256_movemask_epi8, _mm256_set1_epi8, _mm512_cmpeq_epi8_mask, _mm512_loadu_si512,
        _mm512_set1_epi8, _pdep_u64, _pext_u64,
    };

    use super::{Kernel, Simd};

    /// Constructed only by `with_avx512` and `with_avx2`, so a value proves that the processor supports its
    /// instructions.
    #[derive(Clone, Copy)]
    struct Avx<const IS_512: bool>;

    #[target_feature(enable = "avx512bw,avx2,bmi1,bmi2,popcnt")]
    pub fn with_avx512<K: Kernel>(kernel: K) -> K::Output {
        kernel.run(Avx::<true>)
    }

    #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
    pub fn with_avx2<K: Kernel>(kernel: K) -> K::Output {
        kernel.run(Avx::<false>)
    }

    impl<const IS_512: bool> Simd for Avx<IS_512> {
        #[inline(always)]
        fn match_byte(self, chunk: [u8; 64], byte: u8) -> u64 {
            // SAFETY: `self` proves that the instructions are supported, and `chunk` has the 64 bytes that are loaded.
            unsafe {
                if IS_512 {
                    return _mm512_cmpeq_epi8_mask(
                        _mm512_loadu_si512(chunk.as_ptr().cast()),
                        _mm512_set1_epi8(byte as i8),
                    );
                }
                let [low, high]: [__m256i; 2] = bytemuck::cast(chunk);
                let low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(low, _mm256_set1_epi8(byte as i8)));
                let high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(high, _mm256_set1_epi8(byte as i8)));
                u64::from(low as u32) | u64::from(high as u32) << 32
            }
        }

        #[inline(always)]
        fn select_bit(self, mask: u64, rank: u32) -> u32 {
            // SAFETY: `self` proves that BMI2 is supported.
            unsafe { _pdep_u64(1 << rank, mask) }.trailing_zeros()
        }

        #[inline(always)]
        fn extract_bits(self, bits: u64, mask: u64) -> u64 {
            // SAFETY: `self` proves that BMI2 is supported.
            unsafe { _pext_u64(bits, mask) }
        }
    }
}
