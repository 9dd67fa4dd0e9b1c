//! A refused change commits nothing, and stays refused.

use sheen_client::{Error, Fid, Node, SetAttr};
use sheen_proto::mds::{Change, Modify, Name};

use super::raw::Raw;
use super::world::server_key;
use super::{MDS, MDT, simulate, small};

#[test]
fn refusals_commit_nothing() {
    simulate(1, async |world| {
        let host = world.host().await;
        host.client.create_dir("d").await.unwrap();
        host.put_small("d/f", b"data").await;
        let before = host.count([MDT], "last_entry").await;
        assert_eq!(host.client.create_dir("d").await.err(), Some(Error::Exists));
        assert_eq!(host.client.open("d/f", &small().create_new(true)).await.err(), Some(Error::Exists));
        assert_eq!(host.client.remove_dir("d").await, Err(Error::NotEmpty));
        assert_eq!(host.client.rename("d/none", "d/g").await, Err(Error::NotFound));
        assert_eq!(host.count([MDT], "last_entry").await, before);
    });
}

#[test]
fn a_late_copy_of_a_refused_change_is_not_made_also_after_a_restart() {
    simulate(1, async |world| {
        let host = world.host().await;
        let mut open_to_all = SetAttr::default();
        open_to_all.mode = Some(0o777);
        host.client.namespace().set_attr(Fid::ROOT, open_to_all, None).await.unwrap();
        let raw = Raw::new(world, server_key()).await;
        let at = || Name { parent: Fid::ROOT, name: b"f".into() };
        let request = |id, change| Modify { aware: vec![Fid::ROOT], ..raw.modify(id, vec![change]) };
        let send = async |request: Modify| raw.ask(request).await?.0.remove(0).unwrap().map(drop);
        let ticket = raw.numbers.take();
        let late = request(ticket.id(), Change::Unlink(at()));
        assert_eq!(send(late.clone()).await, Err(Error::NotFound));

        let contents = Default::default();
        let make = Change::Make {
            at: at(),
            mode: 0,
            umask: 0,
            node: Node::Fifo,
            contents,
            atime_nanos: None,
            like: None,
        };
        assert_eq!(send(request(raw.numbers.take().id(), make.clone())).await, Ok(()));
        assert_eq!(send(late.clone()).await, Err(Error::NotFound));
        // The MDS hears that the first request is over, and commits nothing that says so.
        drop(ticket);
        assert_eq!(send(request(raw.numbers.take().id(), make)).await, Err(Error::Exists));
        assert!(send(late.clone()).await.is_err());
        world.kill(MDS);
        world.start(MDS);
        raw.reclaim(&[]).await.unwrap();
        assert!(send(late).await.is_err());
        assert_eq!(send(request(raw.numbers.take().id(), Change::Unlink(at()))).await, Ok(()));
    });
}
