//! Pools: named sets of OSTs that a layout can be confined to.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Error, OstIndex, Result};

/// The longest name, as in Lustre.
const MAX_POOL_NAME: usize = 15;
/// The most pools.
const MAX_POOLS: usize = 1024;

/// The OSTs of each pool. An OST may be in several.
pub type Pools = BTreeMap<String, BTreeSet<OstIndex>>;

/// A change to one pool. It affects only files that are made afterwards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PoolChange {
    /// Makes the pool, of these OSTs.
    New(BTreeSet<OstIndex>),
    /// Adds these OSTs.
    Add(BTreeSet<OstIndex>),
    /// Removes these OSTs.
    Remove(BTreeSet<OstIndex>),
    /// Removes the pool.
    Destroy,
}

/// The OSTs of the pool `name`.
pub fn members<'a>(pools: &'a Pools, name: &str) -> Result<&'a BTreeSet<OstIndex>> {
    pools.get(name).ok_or_else(|| {
        Error::invalid(format!("there is no pool \"{}\"; `sheen pool list` lists them", name.escape_debug()))
    })
}

pub(crate) fn check_known<'a>(
    named: impl IntoIterator<Item = &'a OstIndex>,
    osts: &[OstIndex],
) -> Result<()> {
    match named.into_iter().find(|ost| !osts.contains(ost)) {
        Some(OstIndex(unknown)) => {
            Err(Error::invalid(format!("there is no OST {unknown}; `sheen osts` lists them")))
        }
        None => Ok(()),
    }
}

impl PoolChange {
    /// Applies the change to the pool `name` of a file system with `osts`.
    pub fn apply(&self, pools: &mut Pools, name: &str, osts: &[OstIndex]) -> Result<()> {
        if let Self::New(named) | Self::Add(named) = self {
            check_known(named, osts)?;
        }
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let changed = match self {
            Self::New(_) if !(1..=MAX_POOL_NAME).contains(&name.len()) || !name.bytes().all(plain) => {
                return Err(Error::invalid(format!(
                    "a pool's name is 1 to {MAX_POOL_NAME} letters, digits, - or _"
                )));
            }
            Self::New(_) if pools.contains_key(name) => {
                return Err(Error::invalid(format!("the pool {name} already exists")));
            }
            Self::New(_) if pools.len() >= MAX_POOLS => {
                return Err(Error::invalid(format!("a file system has at most {MAX_POOLS} pools")));
            }
            Self::New(named) => named.clone(),
            Self::Add(named) => members(pools, name)? | named,
            Self::Remove(named) => {
                if let Some(OstIndex(absent)) = named.difference(members(pools, name)?).next() {
                    return Err(Error::invalid(format!("OST {absent} is not in the pool {name}")));
                }
                members(pools, name)? - named
            }
            Self::Destroy => return members(pools, name).map(drop).inspect(|()| drop(pools.remove(name))),
        };
        pools.insert(name.into(), changed);
        Ok(())
    }
}
