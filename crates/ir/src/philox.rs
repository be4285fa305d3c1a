//! Philox4x32-10, the counter-based generator of Salmon et al., as cuRAND and so PyTorch use it on a GPU.

const MULTIPLIERS: [u64; 2] = [0xd251_1f53, 0xcd9e_8d57];
const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];
const ROUNDS: usize = 10;

fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

/// The four words of one block of a stream.
fn block(seed: u64, stream: u64, number: u64) -> [u32; 4] {
    let (mut key, [mut a, mut b], [mut c, mut d]) = (halves(seed), halves(number), halves(stream));
    for _ in 0..ROUNDS {
        let [a_low, a_high] = halves(MULTIPLIERS[0] * u64::from(a));
        let [c_low, c_high] = halves(MULTIPLIERS[1] * u64::from(c));
        [a, b, c, d] = [c_high ^ b ^ key[0], c_low, a_high ^ d ^ key[1], a_low];
        key = [0, 1].map(|half| key[half].wrapping_add(KEY_STEPS[half]));
    }
    [a, b, c, d]
}

pub(crate) fn uniform(seed: u64, stream: u64, position: u64) -> f32 {
    let word = block(seed, stream, position / 4)[position as usize % 4];
    (word as f32 + 0.5) / (1u64 << 32) as f32
}

#[cfg(test)]
mod tests {
    #[test]
    fn blocks_are_the_published_ones() {
        assert_eq!(super::block(0, 0, 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        let digits_of_pi = super::block(0x299f_31d0_a409_3822, 0x0370_7344_1319_8a2e, 0x85a3_08d3_243f_6a88);
        assert_eq!(digits_of_pi, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
    }
}
