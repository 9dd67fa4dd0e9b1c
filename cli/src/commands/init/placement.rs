//! Which replica each device holds. What has been placed never moves by itself, and no host gets two replicas of
//! one target. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use sheen_cluster::Source;
use sheen_proto::map::{MAX_MDTS, MAX_OSTS, REPLICA_INDEXES};
use sheen_proto::{MdtIndex, OstIndex, Target};

use super::description::{Description, Kind, Listed};
use crate::config::require;
use crate::output::text;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Placed {
    pub(super) host: String,
    pub(super) path: PathBuf,
    pub(super) kind: Kind,
    pub(super) index: u16,
    pub(super) replica: u8,
    /// How many the target is formed with. A replica that joins later has none.
    pub(super) replicas: Option<u8>,
    /// The replica that it relieves.
    pub(super) takes: Option<u8>,
}

impl Placed {
    pub(super) fn target(&self) -> Target {
        match self.kind {
            Kind::Mgt => Target::Mgt,
            Kind::Mdt => Target::Mdt(MdtIndex(self.index)),
            Kind::Ost => Target::Ost(OstIndex(self.index)),
        }
    }

    pub(super) fn name(&self) -> String {
        format!("{}.{}", self.target(), self.replica)
    }

    pub(super) fn is_on(&self, listed: &Listed<'_>) -> bool {
        (&*self.host, &self.path) == (listed.host, &listed.device.path)
    }

    /// A target that was formed with one replica also lends that its name.
    fn is_called(&self, name: &str) -> bool {
        let name = bare(name);
        name.eq_ignore_ascii_case(&self.name())
            || (self.replicas == Some(1) && name.eq_ignore_ascii_case(&self.target().to_string()))
    }

    pub(super) fn is_same_replica(&self, other: &Self) -> bool {
        (self.target(), self.replica, &self.host) == (other.target(), other.replica, &other.host)
    }

    pub(super) fn relieves(&self, other: &Self) -> bool {
        (self.target(), self.takes) == (other.target(), Some(other.replica))
    }
}

/// Without the file system's name, which `sheen status` puts first.
fn bare(name: &str) -> &str {
    name.trim().rsplit('-').next().unwrap_or_default()
}

fn is_listed(placed: &Placed, description: &Description) -> bool {
    description.devices().any(|listed| placed.is_on(&listed))
}

/// The placement for `description` that keeps `earlier`. Devices that it leaves out are spare.
pub(super) fn extend(earlier: &[Placed], description: &Description, source: &Source) -> Result<Vec<Placed>> {
    let earlier = renamed(earlier, description, source)?;
    let mut placed = earlier.clone();
    let mut free = Vec::new();
    for listed in description.devices() {
        let wish = listed.device.takes.as_ref().or(listed.device.joins.as_ref());
        match (earlier.iter().find(|placed| placed.is_on(&listed)), wish) {
            (Some(held), _) => {
                let target = held.target().to_string();
                let same = |wish: &String| {
                    bare(wish).split('.').next().is_some_and(|name| name.eq_ignore_ascii_case(&target))
                };
                let kept = held.kind == listed.kind && wish.is_none_or(same);
                require!(
                    kept,
                    source,
                    listed.key,
                    "{} of {} already holds {}",
                    text(&held.path),
                    held.host,
                    held.name()
                );
            }
            (None, Some(_)) => {
                placed.push(join(&placed, &listed, description).with_context(|| source.place(&listed.key))?)
            }
            (None, None) => free.push(listed),
        }
    }
    let (kept, dropped): (Vec<_>, Vec<_>) =
        placed.iter().cloned().partition(|placed| is_listed(placed, description));
    for gone in dropped {
        let others = || kept.iter().filter(|other| other.target() == gone.target());
        let removed =
            description.removed.iter().any(|name| gone.is_called(name)) && others().next().is_some();
        let name = gone.name();
        let host = description.server.iter().position(|server| server.host == gone.host);
        require!(
            removed || placed.iter().any(|other| other.relieves(&gone)),
            source,
            host.map(|at| format!("server.{at}")).unwrap_or_default(),
            "{} of {} holds {name}, and is no longer listed; put it back, give its new path `was`, give a device on another host `takes = \"{name}\"`, or after `sheen replica remove` write `removed = [\"{name}\"]`",
            text(&gone.path),
            gone.host
        );
    }
    form_all(kept, &free, description, source)
}

/// With the new path of each device that `was` at another, or `takes` the replica of one that its host no longer lists.
/// That does nothing once the path has a replica.
fn renamed(earlier: &[Placed], description: &Description, source: &Source) -> Result<Vec<Placed>> {
    let mut placed = earlier.to_vec();
    for listed in description.devices().filter(|listed| !earlier.iter().any(|placed| placed.is_on(listed))) {
        let is_taken = |placed: &&Placed| {
            placed.host == listed.host
                && listed.device.takes.as_ref().is_some_and(|name| placed.is_called(name))
                && !is_listed(placed, description)
        };
        let taken = earlier.iter().find(is_taken);
        let has_others =
            |taken: &Placed| earlier.iter().any(|other| other.target() == taken.target() && other != taken);
        require!(
            taken.is_none_or(has_others),
            source,
            listed.key,
            "that is the only copy, so nothing could fill the new device"
        );
        let Some(was) = listed.device.was.as_ref().or(taken.map(|taken| &taken.path)) else { continue };
        let held = placed.iter_mut().find(|placed| (&*placed.host, &placed.path) == (listed.host, was));
        let unknown =
            || format!("{}: {} of {} holds nothing", source.place(&listed.key), text(was), listed.host);
        held.with_context(unknown)?.path.clone_from(&listed.device.path);
    }
    Ok(placed)
}

/// A further replica of an existing target.
fn join(
    placed: &[Placed],
    Listed { host, kind, device, .. }: &Listed<'_>,
    description: &Description,
) -> Result<Placed> {
    let model = match (&device.takes, &device.joins) {
        (Some(name), _) => placed.iter().find(|placed| placed.is_called(name)).with_context(|| {
            format!("there is no replica {name:?} to take; `sheen status` has their names, such as OST0002.1")
        })?,
        (_, name) => {
            let name = bare(name.as_deref().unwrap_or_default());
            let found = placed.iter().find(|placed| placed.target().to_string().eq_ignore_ascii_case(name));
            found.with_context(|| format!("there is no target {name:?} to join"))?
        }
    };
    let target = model.target();
    let takes = device.takes.as_ref().map(|_| model.replica);
    let siblings = || placed.iter().filter(|other| other.target() == target);
    if model.kind != *kind {
        bail!("{target} is not an {kind}");
    }
    if let Some(other) = siblings().find(|other| other.host == *host && is_listed(other, description)) {
        bail!(
            "{host} already has {}, and replicas must be on different hosts; to swap the disks, drop {} in the same change",
            other.name(),
            text(&other.path)
        );
    }
    if let Some(other) = siblings().find(|other| takes.is_some() && other.relieves(model)) {
        bail!("{} has already gone to {}, as {}", model.name(), other.host, other.name());
    }
    let highest = siblings().map(|other| other.replica).max().unwrap_or(0);
    let unused =
        |number: &u8| siblings().all(|other| other.replica != *number && other.takes != Some(*number));
    let replica = (highest..REPLICA_INDEXES).chain(0..highest).find(unused);
    let replica = replica
        .with_context(|| format!("{target} has {REPLICA_INDEXES} devices; drop those that it has left"))?;
    Ok(Placed {
        host: (*host).into(),
        path: device.path.clone(),
        replica,
        replicas: None,
        takes,
        ..model.clone()
    })
}

fn form_all(
    mut placed: Vec<Placed>,
    free: &[Listed<'_>],
    description: &Description,
    source: &Source,
) -> Result<Vec<Placed>> {
    let founders: Vec<_> = free.iter().filter(|listed| listed.kind == Kind::Mgt).collect();
    let key = founders.last().map_or("", |last| &last.key);
    if placed.iter().any(|placed| placed.kind == Kind::Mgt) {
        require!(
            founders.is_empty(),
            source,
            key,
            "the MGT exists, so a new `mgt` needs `joins = \"MGT\"` or `takes`"
        );
    } else {
        let count = founders.len();
        require!(
            [1, 3, 5].contains(&count),
            source,
            key,
            "1, 3 or 5 servers must have an `mgt`, and {count} do"
        );
        form(&mut placed, free, Kind::Mgt, 1, u8::try_from(count)?);
    }
    let stays = |mgt: &&Placed| mgt.kind == Kind::Mgt && !placed.iter().any(|other| other.relieves(mgt));
    let members = [5, 3]
        .into_iter()
        .find(|count| usize::from(*count) <= placed.iter().filter(stays).count())
        .unwrap_or(1);
    for (kind, limit, count, key) in [
        (Kind::Mdt, MAX_MDTS, description.mdt_replicas.unwrap_or(members), "mdt_replicas"),
        (Kind::Ost, MAX_OSTS, description.replicas, "replicas"),
    ] {
        form(&mut placed, free, kind, limit, count);
        require!(
            placed.iter().any(|placed| placed.kind == kind),
            source,
            key,
            "an {kind} is to have {count} replicas, so at least {count} servers need `{}s`",
            kind.to_string().to_lowercase()
        );
    }
    Ok(placed)
}

/// A free device, and the number of its host.
type Free<'a> = (usize, &'a Listed<'a>);

fn size((_, listed): &Free<'_>) -> Option<u64> {
    listed.device.size.map(|size| size.0)
}

/// Deals `devices` out to as many groups of `count` as they allow, the largest first. Returns those, and the rest.
fn deal<'a>(mut devices: Vec<Free<'a>>, hosts: usize, count: u8) -> (Vec<Vec<Free<'a>>>, Vec<Free<'a>>) {
    devices.sort_by_key(|device| Reverse(size(device)));
    let mut left = vec![VecDeque::new(); hosts];
    devices.into_iter().for_each(|device| left[device.0].push_back(device));
    let groups = group(left.iter().map(VecDeque::len).collect(), count.into());
    let mut take = |host: usize| left[host].pop_front().expect("it was counted");
    let groups = groups.into_iter().map(|group| group.into_iter().map(&mut take).collect()).collect();
    (groups, left.into_iter().flatten().collect())
}

/// Groups of `count` devices on different hosts. Devices of one size go together, unless that gives less room in all.
fn pair<'a>(devices: &[Free<'a>], hosts: usize, count: u8) -> Vec<Vec<Free<'a>>> {
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    devices.iter().for_each(|device| classes.entry(Reverse(size(device))).or_default().push(*device));
    let mut by_size = Vec::new();
    let mut rest = Vec::new();
    for class in classes.into_values() {
        let (groups, left) = deal(class, hosts, count);
        by_size.extend(groups);
        rest.extend(left);
    }
    by_size.extend(deal(rest, hosts, count).0);
    let mixed = deal(devices.to_vec(), hosts, count).0;
    let room = |groups: &[Vec<Free<'_>>]| {
        let smallest = groups.iter().filter_map(|group| group.iter().filter_map(size).min());
        let are_known = devices.iter().all(|device| size(device).is_some());
        (if are_known { smallest.map(u128::from).sum() } else { 0 }, groups.len())
    };
    if room(&mixed) > room(&by_size) { mixed } else { by_size }
}

/// Makes as many targets of `count` replicas as the free devices allow.
fn form(placed: &mut Vec<Placed>, free: &[Listed<'_>], kind: Kind, limit: u16, count: u8) {
    let mut hosts = Vec::new();
    let mut devices = Vec::new();
    for listed in free.iter().filter(|listed| listed.kind == kind) {
        if hosts.last() != Some(&listed.host) {
            hosts.push(listed.host);
        }
        devices.push((hosts.len() - 1, listed));
    }
    let of_kind = || placed.iter().filter(|placed| placed.kind == kind);
    let leads = |host: &&str| of_kind().filter(|placed| placed.host == *host && placed.replica == 0).count();
    let heads = hosts.iter().map(leads).collect();
    let indexes = of_kind().map(|placed| placed.index + 1).max().unwrap_or(0)..limit;
    let mut groups = pair(&devices, hosts.len(), count);
    groups.truncate(indexes.len());
    let mut orders: Vec<Vec<_>> =
        groups.iter().map(|group| group.iter().map(|(host, _)| *host).collect()).collect();
    choose_heads(&mut orders, heads);
    for ((index, mut group), order) in indexes.zip(groups).zip(orders) {
        group.sort_by_key(|(host, _)| order.iter().position(|other| other == host));
        for (replica, (_, listed)) in (0..).zip(group) {
            let host = listed.host.into();
            let path = listed.device.path.clone();
            placed.push(Placed { host, path, kind, index, replica, replicas: Some(count), takes: None });
        }
    }
}

/// Groups of `count` different hosts, each of which has `left` devices. The fullest hosts go first, which strands the
/// fewest devices. Among equals go those that share the least, so that the work of a lost host falls on many.
fn group(mut left: Vec<usize>, count: usize) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut shared = BTreeMap::<(usize, usize), usize>::new();
    loop {
        let mut chosen: Vec<usize> = Vec::new();
        while chosen.len() < count {
            let overlap =
                |at: usize| chosen.iter().filter_map(|other| shared.get(&(at, *other))).sum::<usize>();
            let open = (0..left.len()).filter(|at| !chosen.contains(at) && left[*at] > 0);
            let Some(next) = open.min_by_key(|at| (Reverse(left[*at]), overlap(*at))) else { return groups };
            chosen.push(next);
        }
        for one in &chosen {
            left[*one] -= 1;
            chosen.iter().for_each(|other| *shared.entry((*one, *other)).or_default() += 1);
        }
        groups.push(chosen);
    }
}

/// Puts first in each group the host that is to take its writes. `heads` counts those that each host has already.
fn choose_heads(groups: &mut [Vec<usize>], mut heads: Vec<usize>) {
    for new in 0..groups.len() {
        // A host can take one more and still have as many, if it hands one of its own to another member of that group.
        let mut reached = groups[new].clone();
        let mut through = vec![None; heads.len()];
        reached.iter().for_each(|host| through[*host] = Some(new));
        let fewest = heads.iter().copied().min();
        let mut next = 0;
        while let Some(&host) = reached.get(next).filter(|host| Some(heads[**host]) != fewest) {
            for (at, group) in groups[..new].iter().enumerate().filter(|(_, group)| group[0] == host) {
                for &member in group {
                    if through[member].is_none() {
                        through[member] = Some(at);
                        reached.push(member);
                    }
                }
            }
            next += 1;
        }
        let mut host = reached.into_iter().min_by_key(|host| heads[*host]).expect("a group has a member");
        heads[host] += 1;
        while let Some(at) = through[host] {
            let relieved = groups[at][0];
            groups[at].sort_by_key(|member| *member != host);
            if at == new {
                break;
            }
            host = relieved;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::description::Device;
    use super::*;

    #[test]
    fn replicas_are_on_different_hosts_and_no_device_is_stranded_needlessly() {
        let names = ["a", "b", "c", "d"];
        let devices: Vec<_> =
            (0..5).map(|at| Device { path: format!("/{at}").into(), ..Device::default() }).collect();
        for (shape, count) in (0..6usize.pow(4)).flat_map(|shape| (1..=3).map(move |count| (shape, count))) {
            let sizes = [1, 6, 36, 216].map(|place| shape / place % 6);
            let listed = |(host, size): (&'static str, usize)| {
                devices[..size].iter().map(move |device| Listed {
                    key: String::new(),
                    host,
                    kind: Kind::Ost,
                    device,
                })
            };
            let free = names.into_iter().zip(sizes).flat_map(listed).collect::<Vec<_>>();
            let mut placed = Vec::new();
            form(&mut placed, &free, Kind::Ost, MAX_OSTS, count);
            // A host can give each target one device at most.
            let fits = |targets: &usize| {
                sizes.iter().map(|size| size.min(targets)).sum::<usize>() >= targets * usize::from(count)
            };
            let most = (0..=20).filter(fits).max().unwrap();
            assert_eq!(placed.len(), most * usize::from(count), "{sizes:?} by {count}");
            assert_eq!(
                placed.iter().map(|one| (&one.host, one.index)).collect::<BTreeSet<_>>().len(),
                placed.len()
            );
            assert_eq!(
                placed.iter().map(|one| (&one.host, &one.path)).collect::<BTreeSet<_>>().len(),
                placed.len()
            );
            if sizes == [sizes[0]; 4] {
                let heads = names
                    .map(|host| placed.iter().filter(|one| one.host == host && one.replica == 0).count());
                assert!(
                    heads.iter().max().unwrap() - heads.iter().min().unwrap() <= 1,
                    "{sizes:?} by {count}: {heads:?}"
                );
            }
        }
    }
}
