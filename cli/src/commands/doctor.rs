//! `sheen doctor`: what this host lacks, and what to change.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::Serialize;
use sheen_hw::disk::{FileDevice, Ring};
use sheen_hw::{BLOCK, cores, rdma, topology};

use crate::config::size::Size;
use crate::output::{self, say, text};
use crate::wiring::memlock;
use crate::wiring::servers::IO_URING_REMEDY;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The folder that is to hold targets
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Sheen runs, but slower.
    Warning,
    /// Something will not run.
    Problem,
}

type Finding = (Verdict, String);

fn io_uring() -> Finding {
    let tried = cores::spawn("doctor".into(), async |env| Ring::new(&env, None).map(drop));
    match tried
        .and_then(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        .flatten()
    {
        Ok(()) => (Verdict::Ok, "available".into()),
        Err(error) => {
            (Verdict::Warning, format!("not available ({error}), which slows servers; {IO_URING_REMEDY}"))
        }
    }
}

fn memlock(rails: usize) -> Finding {
    let needed = memlock::client(rails).max(cores::available() as u64 * memlock::oss_core(rails, true));
    match (memlock::shortage(needed), memlock::limit()) {
        (Some(shortage), _) if rails > 0 => {
            (Verdict::Problem, format!("for RDMA with an OST on each core, {shortage}"))
        }
        (Some(shortage), _) => {
            (Verdict::Warning, format!("for fixed buffers with an OST on each core, {shortage}"))
        }
        (None, Some(limit)) => (Verdict::Ok, Size(limit).rounded()),
        (None, None) => (Verdict::Ok, "unlimited".into()),
    }
}

fn direct_io(folder: &Path) -> Finding {
    let path = folder.join(format!(".sheen-doctor.{:x}", rand::random::<u64>()));
    match FileDevice::create(&path, BLOCK as u64).map(|_| std::fs::remove_file(&path)) {
        Ok(_) => (Verdict::Ok, format!("works in {}", text(folder))),
        Err(error) => (Verdict::Problem, format!("a target cannot be made in {}: {error}", text(folder))),
    }
}

fn fuse() -> Finding {
    sheen_fuse::check_host().map_or_else(
        |error| (Verdict::Problem, error.to_string()),
        |()| (Verdict::Ok, "this user can mount".into()),
    )
}

fn rdma(ports: &[rdma::Port]) -> Vec<Finding> {
    if let Some(fault) = rdma::explain(None) {
        return vec![(
            if ports.is_empty() { Verdict::Warning } else { Verdict::Problem },
            format!("only TCP works: {fault}"),
        )];
    }
    let finding = |(at, port): (usize, &rdma::Port)| {
        let rdma::Port { device, number, link_layer, rate, .. } = port;
        let shares = |other: &&rdma::Port| other.subnet == port.subnet && other.addresses != port.addresses;
        match (port.fault(), port.trial(), ports[..at].iter().find(shares)) {
            (Some(fault), ..) => (Verdict::Warning, fault),
            (_, Some(fault), _) => (Verdict::Problem, fault),
            (.., Some(other)) => (
                Verdict::Warning,
                format!(
                    "port {number} of {device} shares a subnet with port {} of {}, so calls leave through only \
                     one of them; give each rail its own",
                    other.number, other.device
                ),
            ),
            _ => (Verdict::Ok, format!("port {number} of {device} is active, {link_layer}, {rate}")),
        }
    };
    ports.iter().enumerate().map(finding).collect()
}

/// A byte that crosses between sockets on its way from drive to NIC costs bandwidth.
fn numa(cpus: &[u32], nics: &[(String, Option<u32>)], drives: &[(String, Option<u32>)]) -> Vec<Finding> {
    let placed = |devices: &[(String, Option<u32>)]| -> Vec<_> {
        devices.iter().filter_map(|(name, node)| Some((name.clone(), (*node)?))).collect()
    };
    let nics = placed(nics);
    let drives = placed(drives);
    let out_of_reach = nics.iter().chain(&drives).filter(|(_, node)| !cpus.contains(node)).map(|(name, node)| {
        format!("{name} is on node {node}, where this process may not run; start Sheen under `numactl -N {node} -m {node}`")
    });
    let lonely = |(_, node): &&(String, u32)| !nics.is_empty() && nics.iter().all(|(_, near)| near != node);
    let far_from_nics = drives.iter().filter(lonely).map(|(name, node)| {
        format!("{name} is on node {node}, which has no RDMA port; move it, or add a NIC there")
    });
    let warnings: Vec<_> =
        out_of_reach.chain(far_from_nics).map(|warning| (Verdict::Warning, warning)).collect();
    match cpus {
        _ if !warnings.is_empty() => warnings,
        [] | [_] => vec![(Verdict::Ok, "the CPUs and devices in use share one node".into())],
        _ => vec![(
            Verdict::Ok,
            "every drive has a NIC on its node; for the most speed run a server under `numactl` on each"
                .into(),
        )],
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let ports = rdma::ports();
    let nics: Vec<_> = ports
        .iter()
        .filter(|port| port.fault().is_none())
        .map(|port| (port.device.clone(), port.numa_node))
        .collect();
    let checks = [
        ("io_uring", vec![io_uring()]),
        ("memlock", vec![memlock(nics.len())]),
        ("O_DIRECT", vec![direct_io(&arguments.dir)]),
        ("FUSE", vec![fuse()]),
        ("RDMA", rdma(&ports)),
        ("NUMA", numa(&topology::allowed_nodes(), &nics, &topology::nvme_controllers())),
    ];
    let rows =
        checks.iter().flat_map(|(check, findings)| findings.iter().map(move |finding| (check, finding)));
    let report = rows.clone().map(|(check, (verdict, detail))| serde_json::json!({ "check": check, "verdict": verdict, "detail": detail }));
    if arguments.json {
        output::json(&report.collect())?;
    } else {
        for row in report {
            let [verdict, check, detail] =
                ["verdict", "check", "detail"].map(|field| row[field].as_str().unwrap_or_default());
            say!("{verdict:8} {check:9} {detail}")?;
        }
    }
    ensure!(
        rows.into_iter().all(|(_, (verdict, _))| *verdict != Verdict::Problem),
        "this host has a problem"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_far_from_the_cpus_or_the_nics_are_named() {
        let on = |name: &str, node| [(name.to_owned(), node)];
        let advice = |cpus: &[u32], nic, drive| numa(cpus, &on("mlx5_0", nic), &on("nvme0", drive)).remove(0);
        assert!(advice(&[0], Some(0), Some(0)).0 == Verdict::Ok && advice(&[0], None, None).0 == Verdict::Ok);
        assert!(
            advice(&[0], Some(1), Some(0)).1.contains("mlx5_0 is on node 1, where this process may not run")
        );
        assert!(advice(&[0, 1], Some(1), Some(0)).1.contains("nvme0 is on node 0, which has no RDMA port"));
    }
}
