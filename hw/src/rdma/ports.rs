//! The host's RDMA ports, from sysfs, and why one cannot be used.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use super::{Id, Nic};
use crate::topology::{self, NumaNode, attribute, names, numbered};

const CLASS: &str = "/sys/class/infiniband";

/// One port of an RDMA device.
#[derive(Clone, Debug)]
pub struct Port {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1.
    pub number: u16,
    /// `active`, `down`, `init` and so on.
    pub state: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: String,
    /// The rate as the kernel words it, such as `100 Gb/sec (4X EDR)`.
    pub rate: String,
    /// Where the device sits.
    pub numa_node: Option<NumaNode>,
    /// Its network interfaces: IPoIB's, or the Ethernet ones under RoCE.
    pub interfaces: BTreeSet<String>,
    /// Their addresses, by which rdma_cm knows the port.
    pub addresses: Vec<IpAddr>,
    /// The first address of the subnet of the first of them.
    pub subnet: Option<IpAddr>,
}

fn state(device: &str, number: u16) -> Option<String> {
    let text = attribute(&Path::new(CLASS).join(device).join(format!("ports/{number}/state")))?;
    text.rsplit(' ').next().map(str::to_lowercase)
}

/// Whether the port exists, and has no link.
pub fn is_down(device: &str, number: u16) -> bool {
    state(device, number).is_some_and(|state| state == "down")
}

impl Port {
    fn read(device: &str, number: u16, addresses: &[topology::Address]) -> Self {
        let folder = Path::new(CLASS).join(device);
        let port = folder.join(format!("ports/{number}"));
        let text = |name| attribute(&port.join(name)).unwrap_or_default();
        let gids = port.join("gid_attrs/ndevs");
        let siblings = folder.join("device/net");
        let on_this_port = |name: &String| {
            attribute(&siblings.join(name).join("dev_port")) == Some(number.saturating_sub(1).to_string())
        };
        // RoCE's GIDs name their interfaces, IPoIB's share the PCI device, and SoftRoCE has a parent.
        let mut interfaces: BTreeSet<_> =
            names(&gids).iter().filter_map(|gid| attribute(&gids.join(gid))).collect();
        interfaces.extend(names(&siblings).into_iter().filter(on_this_port));
        interfaces.extend(attribute(&folder.join("parent")));
        let bond = |name: &String| {
            let master = Path::new("/sys/class/net").join(name).join("master").read_link().ok()?;
            Some(master.file_name()?.to_string_lossy().into_owned())
        };
        interfaces.extend(interfaces.iter().filter_map(bond).collect::<Vec<_>>());
        let own = addresses.iter().filter(|address| interfaces.contains(&address.interface));
        Self {
            device: device.to_owned(),
            number,
            state: state(device, number).unwrap_or_default(),
            link_layer: text("link_layer"),
            rate: text("rate"),
            numa_node: topology::device_node("infiniband", device),
            subnet: own.clone().next().map(|address| address.subnet),
            addresses: own.map(|address| address.ip).collect(),
            interfaces,
        }
    }

    /// Why the port cannot carry traffic, and what to do.
    pub fn fault(&self) -> Option<String> {
        let Self { device, number, state, .. } = self;
        let interface = self.interfaces.first().map_or("INTERFACE", String::as_str);
        let fault = match state.as_str() {
            "active" if !self.addresses.is_empty() => return None,
            "active" if self.interfaces.is_empty() => {
                "has no network interface; load IPoIB with `modprobe ib_ipoib`, and give it an address".into()
            }
            "active" => {
                format!("has no address; give it one with `ip address add ADDRESS/BITS dev {interface}`")
            }
            "init" | "armed" => "waits for a subnet manager; run `opensm` on one host of the fabric".into(),
            _ => format!("is {state}; check its cable, and run `ip link set {interface} up`"),
        };
        Some(format!("port {number} of {device} {fault}"))
    }

    /// As [`Port::fault`], but it also sets the device up once, and so needs a runtime.
    pub fn trial(&self) -> Option<String> {
        let open = |address: IpAddr| {
            let id = Id::new()?;
            id.bind((address, 0).into())?;
            Nic::open(&id, Default::default())
        };
        self.fault().or_else(|| {
            let error = open(*self.addresses.first()?).err()?;
            let remedy = match error.raw_os_error() {
                Some(_) => "; install ibverbs-providers, and check the rights to /dev/infiniband/uverbs*",
                None => "",
            };
            Some(format!("{} cannot be used: {error}{remedy}", self.device))
        })
    }
}

/// Every port of every device, in order.
pub fn ports() -> Vec<Port> {
    let addresses = topology::addresses();
    let mut ports = Vec::new();
    for device in names(Path::new(CLASS)) {
        let numbers = numbered(&Path::new(CLASS).join(&device).join("ports"), "");
        ports.extend(numbers.into_iter().map(|number| Port::read(&device, number, &addresses)));
    }
    ports
}

/// Why this host cannot use RDMA, from the address `local` or else from any, and what to do.
pub fn explain(local: Option<IpAddr>) -> Option<String> {
    if let Err(error) = super::check_library() {
        return Some(error.to_string());
    }
    let ports = ports();
    if ports.is_empty() {
        return Some(
            "this host has no RDMA device; load its driver, or make a SoftRoCE one with \
             `rdma link add rxe0 type rxe netdev INTERFACE`"
                .into(),
        );
    }
    if let Err(error) = rustix::fs::access("/dev/infiniband/rdma_cm", rustix::fs::Access::WRITE_OK) {
        return Some(format!(
            "/dev/infiniband/rdma_cm cannot be opened ({error}); run `modprobe rdma_ucm`, and in a container pass in \
             /dev/infiniband"
        ));
    }
    let Some(local) = local else {
        return ports.iter().map(Port::fault).collect::<Option<Vec<_>>>().map(|faults| faults.join("; "));
    };
    match ports.iter().find(|port| port.addresses.contains(&local)) {
        Some(port) => port.fault(),
        None => {
            Some(format!("no RDMA port has the address {local}; `sheen net show` lists this host's NIDs"))
        }
    }
}
