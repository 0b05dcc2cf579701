//! Tests of the roster's handling of names, duplicate keys, followers and revocations.

use std::time::Duration;

use std::net::IpAddr;

use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use vpc_protocol::control::Instance;
use vpc_types::{address::testing::index, key::PublicKey};

use super::*;
use crate::members::directory::tests::location;

fn roster() -> Roster {
    let mut roster = Roster::new("relay", Arc::default(), Instant::now());
    roster.set_network("red", Some(Ok(admission::tests::served())));
    roster
}

fn join(roster: &mut Roster, name: &str, at: u8) -> Result<Arc<MemberConnection>, Refusal> {
    let admission = admission::tests::join(json!({"name": name, "publicKey": PublicKey([at; 32])}))?;
    let claimed = Claimed { index: index(at.into()), named_since: Timestamp::from_second(at.into()).unwrap() };
    let member = roster.join(admission, claimed, MacKey::new(&[0; 32]), (Instant::now(), 0))?;
    roster.mark_up(&member, Families { ipv4: true, ipv6: false });
    Ok(member)
}

#[test]
fn a_name_stays_with_its_holder_through_a_reconnect_and_passes_on_when_it_leaves() {
    let mut roster = roster();
    let (stale, second) = (join(&mut roster, "db", 2).unwrap(), join(&mut roster, "db", 3).unwrap());
    assert!(second.mailbox.take().topics.contains(&Topic::NameTaken));
    let first = join(&mut roster, "db", 2).unwrap();
    assert_eq!(stale.mailbox.closed().now_or_never().unwrap().reason, Reason::Replaced);
    roster.leave(&stale);
    assert_eq!(roster.resolve(&second, "db.member").unwrap().addresses, [IpAddr::from([198, 19, 0, 2])]);
    roster.leave(&first);
    assert_eq!(roster.resolve(&second, "db.member").unwrap().addresses, [IpAddr::from([198, 19, 0, 3])]);
}

#[test]
fn a_second_process_with_a_key_is_refused_if_the_first_answers_and_waits_no_longer_than_that_is_there() {
    let instance = |id| Instance { id, held_since: Some(id.into()), is_patient: false };
    let mut roster = roster();
    let member_id = (admission::tests::served().network_tag, index(9));
    let holder = location(Some(1), 0).map(|location| Location { instance: Some(instance(2)), ..location });
    roster.set_location(member_id, Some(1), holder);
    assert!([1, 2].into_iter().all(|id| roster.contend(member_id, instance(id)).is_none()), "a senior, and itself");

    let mut verdict = roster.contend(member_id, instance(3)).unwrap();
    roster.learn_alive(member_id, instance(2), None);
    assert_eq!(verdict.try_recv().unwrap().reason, Reason::Duplicate);
    let verdict = roster.contend(member_id, instance(3)).unwrap();
    roster.set_location(member_id, Some(1), None);
    assert!(verdict.now_or_never().unwrap().is_err() && roster.contenders.is_empty());
}

#[test]
fn only_followers_hear_that_a_peer_has_left() {
    let mut roster = roster();
    let [peer, follower, former, stranger] = [2, 3, 4, 5].map(|at| join(&mut roster, "m", at).unwrap());
    assert_eq!([1, 1, 2].map(|digest| roster.follow(&follower, index(2), digest)), [true, false, true].map(Some));
    roster.follow(&former, index(2), 0);
    roster.unfollow(&former, index(2));
    roster.leave(&peer);
    let heard =
        [&follower, &former, &stranger].map(|member| member.mailbox.take().topics.contains(&Topic::Peer(index(2))));
    assert_eq!(heard, [true, false, false]);
    assert!(!roster.is_following(&follower, index(2)));
}

#[test]
fn a_peer_that_moves_between_relays_is_gone_only_with_its_last_place() {
    let mut roster = roster();
    let follower = join(&mut roster, "m", 2).unwrap();
    let member_id = (follower.admission.network_tag, index(9));
    [1, 2].into_iter().for_each(|link| roster.set_location(member_id, Some(link), location(Some(link), link)));
    assert!(roster.follow(&follower, index(9), 0).is_some());
    let heard = [1, 2].map(|link| {
        roster.set_location(member_id, Some(link), None);
        follower.mailbox.take().topics.contains(&Topic::Peer(index(9)))
    });
    assert_eq!(heard, [false, true]);
    assert!(roster.followers.is_empty());
}

#[test]
fn a_revocation_expels_members_and_stops_a_join_that_was_under_way() {
    let mut roster = roster();
    let member = join(&mut roster, "m", 2).unwrap();
    roster.set_network("red", Some(Ok(NetworkConfig { token_id: Some("new".into()), ..admission::tests::served() })));
    assert_eq!(member.mailbox.closed().now_or_never().unwrap().reason, Reason::Revoked);
    assert_eq!(join(&mut roster, "late", 3).err().unwrap().reason, Reason::Revoked);
    assert_eq!(roster.len(), 0);
}

#[test]
fn a_revocation_is_remembered_until_somebody_is_there_again_or_for_a_while() {
    let mut roster = roster();
    let [returns, stays_away, leaves] = [2, 3, 4].map(|at| join(&mut roster, "m", at).unwrap());
    let revoked =
        |roster: &Roster| [&returns, &stays_away, &leaves].map(|member| roster.was_revoked(member.member_id()));
    [&returns, &stays_away].into_iter().for_each(|member| roster.expel(member, Reason::Revoked.because("")));
    roster.leave(&leaves);
    assert_eq!(revoked(&roster), [true, true, false]);
    join(&mut roster, "m", 2).unwrap();
    assert_eq!(revoked(&roster), [false, true, false]);
    roster.expire(Instant::now() + REVOCATION_MEMORY);
    assert_eq!(revoked(&roster), [false; 3]);
}

#[test]
fn a_name_stays_reserved_for_a_while_when_its_holders_relay_is_lost() {
    let (mut roster, now) = (roster(), Instant::now());
    let rival = join(&mut roster, "db", 2).unwrap();
    let member_id = (rival.admission.network_tag, index(9));
    roster.set_location(member_id, Some(1), location(Some(1), 1000));
    roster.lose_location(member_id, 1, now);
    assert!(roster.resolve(&rival, "db.member").is_none());
    roster.expire(now + Duration::from_secs(60));
    assert_eq!(roster.resolve(&rival, "db.member").unwrap().key, rival.admission.key);
}
