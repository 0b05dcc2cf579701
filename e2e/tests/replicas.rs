//! Tests several managers that run at once.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{
    api::{LEADER_LEASE, NETWORK, NODE, text},
    wait,
    world::World,
};

const LEADER: &str = "vpc_manager_leader";

pub fn only_the_leader_acts_and_it_hands_over_within_two_seconds() {
    const RECONCILES: &str = r#"vpc_reconciles_total{controller="vpcnetwork",result="success"}"#;
    let world = World::start();
    let mut leader = world.manager(&[]);
    leader.wait_for_metric(LEADER, 1);
    let standby = world.manager(&[]);
    world.network("red", json!({}));
    leader.wait_for_metric(RECONCILES, 1);
    assert_eq!([standby.metric(LEADER), standby.metric(RECONCILES)], [0, 0]);
    assert_eq!(standby.probe("/livez"), "200 ok\n");
    standby.wait_for_metric(r#"vpc_watch_objects{kind="VPCNetwork",state="readable"}"#, 1);
    standby.wait_for_metric(r#"vpc_certificate_expiry_timestamp_seconds{certificate="relay"}"#, 1);

    let holder = || world.get(LEADER_LEASE, "vpc-manager")["spec"]["holderIdentity"].take();
    let first = holder();
    leader.process.signal(Signal::SIGTERM);
    world.assert_within(Duration::from_secs(2), "the handover", || standby.wait_for_metric(LEADER, 1));
    assert!(leader.process.exit_status().success());
    assert_ne!(holder(), first);
    world.network("blue", json!({}));
}

pub fn freezing_and_killing_the_leader_under_churn_yields_no_duplicate_address() {
    let world = World::start();
    let flags = ["--relay-grace-period=1h", "--claim-quarantine=2s"];
    let first = world.manager(&flags);
    first.wait_for_metric(LEADER, 1);
    let mut second = world.manager(&flags);
    // This lists every address in every status, including duplicates.
    let addresses = || {
        let networks = world.list(NETWORK, "").into_iter().map(|network| text(&network["status"]["overlayCIDR"]));
        let agents = world.list(NODE, "").into_iter().map(|node| text(&node["status"]["agents"][0]["agentAddress"]));
        networks.chain(agents).collect::<Vec<_>>()
    };
    let (stop, made) = (AtomicBool::new(false), AtomicUsize::new(0));
    let churn = || {
        for n in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
            world.create(NETWORK, &format!("n-{n}"), json!({}));
            world.create(NODE, &format!("n-{n}"), json!({"status": {"agents": [{"name": "a"}]}}));
            if n % 2 == 1 && n > 10 {
                [NETWORK, NODE].into_iter().for_each(|kind| world.delete(kind, &format!("n-{}", n - 10)));
            }
            let given: Vec<_> = addresses().into_iter().filter(|address| !address.is_empty()).collect();
            assert_eq!(given.iter().collect::<BTreeSet<_>>().len(), given.len(), "an address has two holders");
            made.store(n, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(200));
        }
    };
    let more_churn = || {
        let goal = made.load(Ordering::Relaxed) + 8;
        wait::until("more churn", || made.load(Ordering::Relaxed) >= goal);
    };
    thread::scope(|scope| {
        scope.spawn(churn);
        more_churn();
        first.process.signal(Signal::SIGSTOP);
        second.wait_for_metric(LEADER, 1);
        // The first manager resumes with a stale cache and unfinished work, while the second works through the backlog.
        first.process.signal(Signal::SIGCONT);
        wait::until_eq(0, || first.metric(LEADER));
        more_churn();
        second.process.kill();
        first.wait_for_metric(LEADER, 1);
        more_churn();
        stop.store(true, Ordering::Relaxed);
    });
    wait::until("everything to have an address of its own", || {
        let all = addresses();
        all.iter().filter(|address| !address.is_empty()).collect::<BTreeSet<_>>().len() == all.len()
    });
}
