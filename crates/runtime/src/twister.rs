//! Dropout's coin flips, bit for bit as PyTorch draws them on the CPU, but a block at a time.
//!
//! PyTorch takes two words of a Mersenne Twister for each flip, through several calls. The stream is serial, but each
//! block of it can be computed with vector instructions, which is several times as fast.

const WORDS: usize = 624;
/// The distance to the word that the recurrence mixes in.
const LAG: usize = 397;
const FRACTION_BITS: u32 = 53;

/// An MT19937 generator, laid out as `at::mt19937` is.
#[repr(C)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Twister {
    seed: u64,
    /// One more than the words that remain in this block.
    left: i32,
    seeded: u8,
    next: u32,
    state: [u32; WORDS],
}

impl Twister {
    pub fn new(seed: u64) -> Self {
        let mut state = [seed as u32; WORDS];
        for at in 1..WORDS {
            state[at] = (state[at - 1] ^ (state[at - 1] >> 30)).wrapping_mul(1_812_433_253).wrapping_add(at as u32);
        }
        Self { seed, left: 1, seeded: 1, next: 0, state }
    }

    /// Sets each flip to `heads` with the given probability, and otherwise to the default.
    pub fn flip<T: Copy + Default>(&mut self, flips: &mut [T], probability: f64, heads: T) {
        // A fraction is below the probability exactly when its numerator is below this.
        let threshold = (probability * (1u64 << FRACTION_BITS) as f64).ceil() as i64;
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            return unsafe { self.flip_avx2(flips, threshold, heads) };
        }
        self.flip_below(flips, threshold, heads);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn flip_avx2<T: Copy + Default>(&mut self, flips: &mut [T], threshold: i64, heads: T) {
        self.flip_below(flips, threshold, heads);
    }

    #[inline(always)]
    fn flip_below<T: Copy + Default>(&mut self, flips: &mut [T], threshold: i64, heads: T) {
        let mut pairs = [[0; 2]; WORDS];
        for flips in flips.chunks_mut(WORDS) {
            self.draw(pairs[..flips.len()].as_flattened_mut());
            for (flip, &[high, low]) in flips.iter_mut().zip(&pairs) {
                let numerator = ((i64::from(high) << 32) | i64::from(low)) & ((1 << FRACTION_BITS) - 1);
                *flip = if numerator < threshold { heads } else { T::default() };
            }
        }
    }

    #[inline(always)]
    fn draw(&mut self, mut words: &mut [u32]) {
        while !words.is_empty() {
            if self.left <= 1 || self.next as usize >= WORDS {
                self.twist();
            }
            let block = &self.state[self.next as usize..];
            let count = block.len().min(self.left as usize - 1).min(words.len());
            let (now, later) = words.split_at_mut(count);
            now.iter_mut().zip(block).for_each(|(word, &raw)| *word = temper(raw));
            (self.left, self.next, words) = (self.left - count as i32, self.next + count as u32, later);
        }
    }

    #[inline(always)]
    fn twist(&mut self) {
        let state = &mut self.state;
        for at in 0..WORDS - LAG {
            state[at] = recur(state[at], state[at + 1], state[at + LAG]);
        }
        for at in WORDS - LAG..WORDS - 1 {
            state[at] = recur(state[at], state[at + 1], state[at + LAG - WORDS]);
        }
        state[WORDS - 1] = recur(state[WORDS - 1], state[0], state[LAG - 1]);
        (self.left, self.next) = (WORDS as i32 + 1, 0);
    }
}

#[inline(always)]
fn recur(word: u32, following: u32, distant: u32) -> u32 {
    let joined = (word & 0x8000_0000) | (following & 0x7fff_ffff);
    distant ^ (joined >> 1) ^ ((following & 1).wrapping_neg() & 0x9908_b0df)
}

#[inline(always)]
fn temper(mut word: u32) -> u32 {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c_5680;
    word ^= (word << 15) & 0xefc6_0000;
    word ^ (word >> 18)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ten_thousandth_word_is_the_one_that_the_cpp_standard_gives() {
        let (mut twister, mut words) = (Twister::new(5489), [0; 10_000]);
        words.chunks_mut(777).for_each(|words| twister.draw(words));
        assert_eq!(words[9_999], 4_123_659_995);
    }

    #[test]
    fn certain_flips_are_certain() {
        for (probability, expected) in [(0.0, 0), (1.0, 7)] {
            let mut flips = [1u8; 2_000];
            Twister::new(0).flip(&mut flips, probability, 7);
            assert_eq!(flips, [expected; 2_000]);
        }
    }
}
