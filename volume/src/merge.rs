//! Rows of the index under newer ones from memory, a step at a time.

use std::collections::BTreeMap;

use crate::Key;

/// Rows in the order of their keys. `None` says that a row is removed.
pub type Layer<T> = Vec<(Key, Option<T>)>;

/// Merges the start of a range. Each of the `layers`, oldest first, has its first `step + 1` rows there, or all that it has.
///
/// Returns the rows as far as every layer reaches, and where the rest starts, if there is any.
pub fn merge_layers<T>(layers: Vec<Layer<T>>, step: usize) -> (Vec<(Key, T)>, Option<Key>) {
    let next = layers.iter().filter_map(|layer| Some(&layer.get(step)?.0)).min().cloned();
    let mut merged = BTreeMap::new();
    merged
        .extend(layers.into_iter().flatten().filter(|(key, _)| next.as_ref().is_none_or(|next| key < next)));
    (merged.into_iter().filter_map(|(key, value)| Some((key, value?))).collect(), next)
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_steps_add_up_to_the_newest_value_of_each_row(
            layers in vec(btree_map(0..30u64, any::<Option<u8>>(), 0..20), 1..4),
            step in 1..5usize,
        ) {
            let key = |number: &u64| Key::new(b't').u64(*number);
            let mut newest = BTreeMap::new();
            layers.iter().for_each(|layer| newest.extend(layer.clone()));
            let expected: Vec<_> = newest.iter().filter_map(|(number, value)| Some((key(number), (*value)?))).collect();
            let mut found = Vec::new();
            let mut next = Some(key(&0));
            while let Some(from) = next {
                let start = |layer: &BTreeMap<u64, Option<u8>>| {
                    let rows = layer.iter().map(|(number, value)| (key(number), *value));
                    rows.filter(|(key, _)| *key >= from).take(step + 1).collect()
                };
                let (rows, rest) = merge_layers(layers.iter().map(start).collect(), step);
                found.extend(rows);
                next = rest;
            }
            prop_assert_eq!(found, expected);
        }
    }
}
