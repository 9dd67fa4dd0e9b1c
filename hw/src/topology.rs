//! Where CPUs and devices sit: their NUMA nodes, from sysfs.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;

use if_addrs::IfAddr;

/// The number of a NUMA node.
pub type NumaNode = u32;

static NODE_OF_CPU: LazyLock<BTreeMap<usize, NumaNode>> = LazyLock::new(|| {
    let nodes = Path::new("/sys/devices/system/node");
    let cpus =
        |node| numbered(&nodes.join(format!("node{node}")), "cpu").into_iter().map(move |cpu| (cpu, node));
    numbered(nodes, "node").into_iter().flat_map(cpus).collect()
});

/// The names in a folder, in order. There are none if it cannot be read.
pub(crate) fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

pub(crate) fn numbered<T: std::str::FromStr>(folder: &Path, prefix: &str) -> Vec<T> {
    names(folder).iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
}

pub(crate) fn attribute(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The node of the CPU that this thread is on.
pub fn current_node() -> Option<NumaNode> {
    NODE_OF_CPU.get(&rustix::thread::sched_getcpu()).copied()
}

/// The nodes of the CPUs that this process may use, in order.
pub fn allowed_nodes() -> Vec<NumaNode> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let usable = |cpu: usize| cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(cpu);
    let mut nodes: Vec<_> =
        NODE_OF_CPU.iter().filter(|(cpu, _)| usable(**cpu)).map(|(_, node)| *node).collect();
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}

/// The node of the device `name` of a sysfs class such as `net`. A virtual device has none.
pub(crate) fn device_node(class: &str, name: &str) -> Option<NumaNode> {
    attribute(&Path::new("/sys/class").join(class).join(name).join("device/numa_node"))?.parse().ok()
}

/// Each NVMe controller, with its node.
pub fn nvme_controllers() -> Vec<(String, Option<NumaNode>)> {
    let with_node = |name: String| (name.clone(), device_node("nvme", &name));
    names(Path::new("/sys/class/nvme")).into_iter().map(with_node).collect()
}

/// A network interface's address.
#[derive(Clone, Debug)]
pub struct Address {
    /// The interface.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// The first address of its subnet.
    pub subnet: IpAddr,
}

/// This host's addresses, apart from link-local ones, with IPv4 first.
pub fn addresses() -> Vec<Address> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(|found| !found.is_link_local());
    // An alias such as `eth0:1` is an address of `eth0`.
    let interface = |label: &str| label.split(':').next().unwrap_or_default().to_owned();
    let subnet = |address: &IfAddr| match address {
        IfAddr::V4(address) => IpAddr::from(address.ip & address.netmask),
        IfAddr::V6(address) => IpAddr::from(address.ip & address.netmask),
    };
    let mut all: Vec<_> = all
        .map(|found| Address {
            ip: found.ip(),
            subnet: subnet(&found.addr),
            interface: interface(&found.name),
        })
        .collect();
    all.sort_by_key(|address| address.ip.is_ipv6());
    all
}

/// The node of the interface that has the address `ip`.
pub fn address_node(ip: IpAddr) -> Option<NumaNode> {
    // Listing the interfaces is not worth it where every answer would be the same.
    if NODE_OF_CPU.values().all(|node| *node == 0) {
        return None;
    }
    device_node("net", &addresses().into_iter().find(|address| address.ip == ip)?.interface)
}
