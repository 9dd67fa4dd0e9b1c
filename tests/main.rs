//! Whole-cluster tests, in one binary so that it is linked once.

mod real;
mod simulated;

/// `len` bytes that differ from seed to seed and from place to place.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}
