//! Who gets in.

use sheen_proto::inode::Credentials;
use sheen_proto::key::{MAX_GROUPS, MAX_NAME};
use sheen_proto::{decode, encode};
use tokio::time::Instant;

use super::rails::simulate;
use super::*;
use crate::driver::{Connected, MemoryNetwork};
use crate::packet::{Header, Kind};

fn nids() -> Nids {
    "10.0.0.1:1@tcp".parse().unwrap()
}

/// It answers with the name of the caller's key, and takes the name "gone" for revoked.
fn serve(env: &Env, network: &MemoryNetwork, limits: ConnectionLimits) -> Task {
    let server = Server::bind(env.clone(), network.driver(env, 0), &nids(), server_key()).unwrap();
    env.local_task(server.guarded(limits, |claim| claim.name == "gone").serve(|request| {
        let name = request.caller().claim.name.clone();
        request.reply(name.as_bytes());
    }))
}

fn net(env: &Env, network: &MemoryNetwork, key: Keyring) -> Net {
    Net::new(env.clone(), network.driver(env, 1), key, Networks::Any)
}

async fn name(net: &Net) -> Result<Bytes, Error> {
    let answer = net.call(&nids(), Lane::Normal, b"", &mut None).await;
    answer.map_err(|failure| failure.causes().next().unwrap().clone())
}

async fn dial(env: &Env, network: &MemoryNetwork) -> Connected {
    network.driver(env, 1).connect(nids()[0]).await.unwrap()
}

/// Sends `messages` and then a request, and returns all that comes back.
async fn recite(env: &Env, network: &MemoryNetwork, messages: &[Bytes]) -> Vec<usize> {
    let (link, mut inbox) = dial(env, network).await;
    let mut lengths = Vec::new();
    messages.iter().for_each(|message| link.send(message.clone()).unwrap());
    link.send(Header::new(Kind::Request, 1).with_body(b"")).unwrap();
    while let Ok(message) = inbox.receive(999).await {
        lengths.push(message.len());
    }
    lengths
}

#[test]
fn no_key_a_replayed_handshake_and_a_changed_claim_are_refused() {
    simulate(async |env, network| {
        let _server = serve(&env, &network, ConnectionLimits::default());
        // An honest handshake, through a listener that notes what the caller says.
        let mut tap = network.driver(&env, 2).listen("10.0.0.2:1@tcp".parse().unwrap()).unwrap();
        let driver = network.driver(&env, 1);
        let tapped = tap.nid();
        let overhear = async {
            let (near, mut from_caller) = tap.accept().await.unwrap();
            let (far, mut from_server) = dial(&env, &network).await;
            let mut said = Vec::new();
            for _ in 0..2 {
                said.push(from_caller.receive(999).await.unwrap());
                far.send(said.last().unwrap().clone()).unwrap();
                near.send(from_server.receive(999).await.unwrap()).unwrap();
            }
            (said, (near, from_caller))
        };
        let honest = async {
            let (link, mut inbox) = driver.connect(tapped).await.unwrap();
            handshake::connect(&env, &node_key("node"), [1; 16], &*link, &mut *inbox).await.unwrap()
        };
        let ((said, _near), _) = tokio::join!(overhear, honest);

        // Each gets the greeting and an empty verdict, and no reply.
        let refused = [said[0].len(), 0];
        assert_eq!(recite(&env, &network, &said).await, refused);
        assert_eq!(recite(&env, &network, &said[..1]).await, refused);
        assert_eq!(recite(&env, &network, &[]).await, refused[..1]);

        // A key file whose claim has been edited, with its checksum made right.
        let bytes = hex::decode(node_key("node").to_text().lines().nth(1).unwrap()).unwrap();
        let claim: Claim = decode(&bytes).unwrap();
        let secrets = &bytes[encode(&claim).len()..bytes.len() - 4];
        let edited = |claim: &Claim| {
            let body = [&encode(claim), secrets].concat();
            let sum = hex::encode(&blake3::hash(&body).as_bytes()[..4]);
            net(
                &env,
                &network,
                Keyring::from_text(&format!("sheen-key 1\n{}{sum}", hex::encode(body))).unwrap(),
            )
        };
        assert_eq!(name(&edited(&claim)).await.unwrap(), "node");
        for forged in [
            Claim { power: Power::Admin, ..claim.clone() },
            Claim { serial: 2, ..claim.clone() },
            Claim { name: "other".into(), ..claim.clone() },
            server_key().claim().clone(),
        ] {
            assert_eq!(name(&edited(&forged)).await, Err(Error::WrongKey));
        }
        assert_eq!(name(&net(&env, &network, node_key("gone"))).await, Err(Error::Revoked));

        let user = Credentials { uid: u32::MAX, gid: u32::MAX, groups: vec![u32::MAX; MAX_GROUPS] };
        let largest = server_key().issue(Claim::new("n".repeat(MAX_NAME), u64::MAX, Power::User(user)));
        assert_eq!(name(&net(&env, &network, largest)).await.unwrap().len(), MAX_NAME);
    });
}

#[test]
fn a_crowd_is_refused_while_others_get_in() {
    simulate(async |env, network| {
        let _server = serve(&env, &network, ConnectionLimits { pending: 8, per_host: 2, in_all: 3 });
        let mut idlers = Vec::new();
        let began = Instant::now();
        for _ in 0..24 {
            idlers.push(dial(&env, &network).await);
        }
        let mut nets = Vec::from(["a", "a", "a", "b", "c"].map(|name| net(&env, &network, node_key(name))));
        let mut outcomes = Vec::new();
        for net in &nets {
            outcomes.push(name(net).await.err());
        }
        assert_eq!(outcomes, [None, None, Some(Error::Crowded), None, Some(Error::Crowded)]);
        assert!(began.elapsed() < Duration::from_secs(2));
        let admin = server_key().issue(Claim::new("admin", 1, Power::Admin));
        assert_eq!(name(&net(&env, &network, admin)).await.unwrap(), "admin");
        nets.remove(0);
        sleep(Duration::from_millis(10)).await;
        assert_eq!(name(&nets[1]).await.unwrap(), "a");

        sleep(handshake::DEADLINE * 2).await;
        for (_, inbox) in &mut idlers {
            while inbox.receive(999).await.is_ok() {}
        }
    });
}

#[test]
fn only_its_recipient_can_unwrap_a_key_and_no_text_shows_a_secret() {
    let server = server_key();
    let admin = node_key("admin");
    let new = node_key("new");
    let wrapped = server.wrap(new.claim().clone(), admin.claim()).unwrap();
    assert!(!new.to_text().contains(&hex::encode(wrapped.secret)));
    assert!(node_key("other").unwrap(wrapped.clone()).is_err());
    assert_eq!(admin.unwrap(wrapped).unwrap().to_text(), new.to_text());
    assert_eq!(format!("{server:?}"), format!("Keyring {{ claim: {:?}, .. }}", server.claim()));

    let text = server.to_text();
    assert_eq!(
        Keyring::from_text(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap().to_text(),
        text
    );
    for end in 0..text.len() - 1 {
        assert!(Keyring::from_text(&text[..end]).is_err());
    }
}
