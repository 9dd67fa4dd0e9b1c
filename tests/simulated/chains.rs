//! Chains of changes across OSTs and MDTs, each made by some client that has just seen the one before. A snapshot must
//! hold the start of a chain and nothing else, and read the same for as long as it exists.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::{ClientAdmin, NamespaceAdmin};
use sheen_client::{Fid, File, FileKind, OpenOptions, OstIndex, StripeCount, StripeSpec, XattrMode};
use sheen_proto::diff::{self, Difference};
use tokio::time::sleep;

use super::model::misbehave;
use super::{Host, Picture, Shape, World, seeds, simulate_shape, writing};

/// Step *n* leaves the number *n* in the next of these, in turn.
#[derive(Clone, Copy)]
enum Place {
    /// The data of a file that stays open, on this OST.
    Object(u16),
    Small,
    /// The name of a file that moves between two MDTs.
    Name,
    Size,
    Xattr,
}

const PLACES: [Place; 8] = {
    use Place::*;
    [Object(0), Small, Object(1), Object(2), Name, Size, Xattr, Object(0)]
};
const ROUND: u64 = PLACES.len() as u64;

pub(super) struct Chain<'a> {
    world: &'a World,
    hosts: &'a [Host],
    top: String,
    /// For each host and each OST.
    files: Vec<Vec<File>>,
    begun: Cell<u64>,
    acknowledged: Cell<u64>,
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

impl<'a> Chain<'a> {
    pub(super) async fn new(world: &'a World, hosts: &'a [Host], name: &str) -> Self {
        let top = hosts[0].place(Fid::ROOT, name, 0, 1).await;
        let last = world.shape.mdts - 1;
        let mut files = Vec::new();
        for (side, mdt) in [("0", last), ("1", last / 2)] {
            hosts[0].place(top, side, mdt, 1).await;
        }
        for host in hosts {
            let open = async |ost| {
                let mut stripe = StripeSpec::default();
                stripe.count = Some(StripeCount::Exactly(1));
                stripe.first_ost = Some(OstIndex(ost));
                host.client.open(format!("{name}/ost{ost}"), &writing().stripe(stripe)).await.unwrap()
            };
            files.push(join_all((0..3).map(open)).await);
        }
        let chain =
            Self { world, hosts, top: name.into(), files, begun: Cell::new(0), acknowledged: Cell::new(0) };
        for step in 0..ROUND {
            chain.write(0, step).await;
        }
        chain.begun.set(ROUND - 1);
        chain.acknowledged.set(ROUND - 1);
        chain
    }

    fn place(step: u64) -> (Place, usize) {
        let index = usize::try_from(step % ROUND).unwrap();
        (PLACES[index], 8 * index)
    }

    async fn write(&self, host: usize, step: u64) {
        let files = &self.files[host];
        let host = &self.hosts[host];
        let top = &self.top;
        let bytes = step.to_le_bytes();
        let named = |step: u64| format!("{top}/{}/n{step}", step / ROUND % 2);
        match Self::place(step) {
            (Place::Object(ost), at) => {
                let file = &files[usize::from(ost)];
                file.write_at(&bytes, at as u64).await.and(file.sync().await).unwrap();
            }
            (Place::Small, _) => host.put_small(&format!("{top}/1/small"), &bytes).await,
            (Place::Name, _) if step < ROUND => host.put_small(&named(step), b"moved").await,
            (Place::Name, _) => host.client.rename(named(step - ROUND), named(step)).await.unwrap(),
            (Place::Size, _) => {
                let file = host.client.open(format!("{top}/size"), &writing()).await.unwrap();
                file.set_len(step).await.and(file.close().await).unwrap();
            }
            (Place::Xattr, _) => {
                let fid = host.client.metadata(format!("{top}/0")).await.unwrap().fid;
                host.client.namespace().set_xattr(fid, b"user.step", &bytes, XattrMode::Any).await.unwrap();
            }
        }
    }

    /// What the place of `step` holds, below `root`.
    async fn read(&self, host: &Host, root: &str, step: u64) -> u64 {
        let top = format!("{root}/{}", self.top);
        match Self::place(step) {
            (Place::Object(ost), at) => number(&host.read(&format!("{top}/ost{ost}")).await.unwrap()[at..]),
            (Place::Small, _) => number(&host.read(&format!("{top}/1/small")).await.unwrap()),
            (Place::Name, _) => {
                let sides = join_all((0..2).map(|side| host.client.read_dir(format!("{top}/{side}")))).await;
                let names: Vec<_> =
                    sides.into_iter().flat_map(Result::unwrap).filter(|one| one.name[0] == b'n').collect();
                assert_eq!(names.len(), 1, "a rename is torn in {root}");
                str::from_utf8(&names[0].name[1..]).unwrap().parse().unwrap()
            }
            (Place::Size, _) => {
                let file = host.client.open(format!("{top}/size"), &OpenOptions::new()).await.unwrap();
                let size = file.metadata().await.unwrap().size;
                assert_eq!(file.read_at(&mut [0; 9], size - 1).await, Ok(1));
                size
            }
            (Place::Xattr, _) => {
                let fid = host.client.metadata(format!("{top}/0")).await.unwrap().fid;
                number(&host.client.namespace().xattr(fid, b"user.step").await.unwrap())
            }
        }
    }

    pub(super) async fn run(&self, done: &Cell<bool>) {
        let mut host = 0;
        while !done.get() {
            let step = self.begun.get() + 1;
            if self.world.below(4) == 0 {
                host = self.world.below(self.hosts.len());
                assert_eq!(self.read(&self.hosts[host], "", step - 1).await, step - 1);
            }
            self.begun.set(step);
            self.write(host, step).await;
            self.acknowledged.set(step);
            sleep(Duration::from_millis([0, 0, 0, 100][self.world.below(4)])).await;
        }
    }
}

/// Each file that differs between two snapshots is in their diff, or a directory above it is.
async fn check_diff(host: &Host, old: &(String, Picture), new: &(String, Picture)) {
    let fid = async |snapshot: &str, path: &str| {
        host.client.metadata(format!("/.snapshots/{snapshot}{path}")).await.ok().map(|attr| attr.fid)
    };
    let epoch = async |snapshot| fid(snapshot, "").await.and_then(Fid::snapshot).unwrap();
    let first = epoch(&old.0).await;
    let second = epoch(&new.0).await;
    let mut entries = BTreeSet::new();
    let mut inodes = BTreeSet::new();
    for mdt in host.client.cluster().map().mdts().collect::<Vec<_>>() {
        let mut next = Some(Vec::new());
        while let Some(from) = next {
            let request = diff::Between { old: first, new: second, from };
            let page = host.client.namespace().diff(mdt, request).await.unwrap();
            for difference in page.differences {
                match difference {
                    Difference::Entry { old, new, .. } => {
                        entries.extend(old.into_iter().chain(new).map(|child| child.fid))
                    }
                    Difference::Inode { fid, .. } => _ = inodes.insert(fid),
                }
            }
            next = page.next;
        }
    }
    for ((name, picture), (_, other)) in [(old, new), (new, old)] {
        let differs = |(path, found): &(&String, &(FileKind, _, _))| {
            found.0 == FileKind::File && other.get(*path) != Some(*found)
        };
        for (path, _) in picture.iter().filter(differs) {
            let mut is_listed = inodes.contains(&fid(name, path).await.unwrap().live());
            for above in Path::new(path).ancestors() {
                is_listed =
                    is_listed || entries.contains(&fid(name, above.to_str().unwrap()).await.unwrap().live());
            }
            assert!(is_listed, "the diff of {} and {} lacks {path}", old.0, new.0);
        }
    }
}

/// Takes, checks and deletes snapshots until it is `done`, and leaves some. Returns how many it took.
pub(super) async fn keep_snapshots(
    world: &World,
    hosts: &[Host],
    chains: &[Chain<'_>],
    done: &Cell<bool>,
) -> u64 {
    let host = || &hosts[world.below(hosts.len())];
    let mut kept = Vec::<(String, Picture)>::new();
    let mut count = 0;
    while !done.get() {
        let name = format!("s{count}");
        let least = chains.iter().map(|chain| chain.acknowledged.get()).collect::<Vec<_>>();
        let root = host().take(&name).await;
        let most: Vec<_> = chains.iter().map(|chain| chain.begun.get()).collect();
        for ((chain, least), most) in chains.iter().zip(least).zip(most) {
            let mut steps = join_all((0..ROUND).map(|step| chain.read(host(), &root, step))).await;
            steps.sort_unstable();
            let last = steps[PLACES.len() - 1];
            assert!(steps[0] + ROUND - 1 == last, "{name} has an effect without its cause: {steps:?}");
            assert!((least..=most).contains(&last), "{name} ends at step {last}, outside {least}..={most}");
        }
        count += 1;
        if world.below(3) > 0 {
            host().delete(&name).await;
            continue;
        }
        kept.push((name, host().picture(&root).await));
        sleep(Duration::from_millis(world.env.below(1500))).await;
        if kept.len() > 2 {
            check_diff(host(), &kept[world.below(2)], &kept[2]).await;
            let (name, picture) = kept.remove(world.below(kept.len()));
            assert!(host().picture(&format!("/.snapshots/{name}")).await == picture, "{name} has changed");
            host().delete(&name).await;
        }
    }
    for (name, picture) in kept {
        assert!(host().picture(&format!("/.snapshots/{name}")).await == picture, "{name} has changed");
    }
    count
}

#[test]
fn no_snapshot_holds_an_effect_without_its_cause() {
    for seed in seeds("0..12") {
        simulate_shape(Shape::FOUR_MDTS, seed, async |world| {
            let hosts = [world.host().await, world.host().await, world.host().await];
            let done = Cell::new(false);
            let chains = join_all(["a", "b", "c"].map(|name| Chain::new(world, &hosts, name))).await;
            // The targets then hear of an epoch at different times, often from a client.
            let inject_faults = async {
                for _ in 0..12 {
                    world.network.heal();
                    for server in world.all().filter(|_| world.below(2) == 0) {
                        let delay = sheen_lnet::driver::Hindrance::Delay(1 << world.below(8));
                        world.network.hinder([0, world.below(5)][world.below(2)], server, delay);
                    }
                    sleep(Duration::from_secs(1)).await;
                }
                world.network.heal();
                done.set(true);
            };
            let calm = Cell::new(true);
            let crashes = misbehave(world, if seed % 2 == 0 { &done } else { &calm });
            let writers = join_all(chains.iter().map(|chain| chain.run(&done)));
            let (count, ..) = tokio::join!(biased; keep_snapshots(world, &hosts, &chains, &done), writers, inject_faults, crashes);
            assert!(count > 0);
            drop(chains);
            hosts[0].assert_nothing_leaks().await;
        });
    }
}
