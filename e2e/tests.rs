//! Lists every test. A test that is not listed here is dead code, which clippy rejects.

mod accounts;
mod agent;
mod api_access;
mod audit;
mod bridge;
mod chart;
mod clones;
mod console;
mod crash;
mod devices;
mod diagnosis;
mod discovery;
mod dns;
mod documents;
mod edits;
mod endings;
mod exposure;
mod failover;
mod faults;
mod fleet;
mod flows;
mod grants;
mod hosts;
mod inspect;
mod liveness;
mod logins;
mod manager;
mod manifests;
mod moves;
mod names;
mod networks;
mod node_proxy;
mod nodes;
mod overload;
mod packaging;
mod packets;
mod path_mtu;
mod paths;
mod peer_proxy;
mod platforms;
mod plugin;
mod pods;
mod policy;
mod protocol;
mod proxies;
mod relay;
mod replicas;
mod revocation;
mod routes;
mod services;
mod setup;
mod stored;
mod strangers;
mod tokens;
mod tools;
mod trust;
mod userspace;
mod vips;
mod wireguard;

macro_rules! by_name {
    ($($module:ident { $($test:ident)* })*) => {
        &[$($((concat!(stringify!($module), "::", stringify!($test)), $module::$test),)*)*]
    };
}

pub const ALL: &[crate::Scenario] = by_name! {
    accounts {
        a_pods_token_admits_it_within_its_entry_until_the_entry_or_the_pod_goes
    }
    agent {
        its_address_lasts_as_long_as_its_key_and_it_leaves_nothing_behind
        a_wrong_token_network_or_certificate_is_one_line_and_it_keeps_trying
        a_problem_on_its_host_ends_it_with_one_line
        it_leaves_out_a_family_that_overlaps_its_host_or_is_turned_off
        it_stores_a_new_ca_and_trusts_it_after_a_restart
    }
    api_access {
        proxies_certificates_and_retries_work_as_for_kubectl_and_a_dead_connection_is_noticed
    }
    audit {
        the_trail_has_who_was_verified_and_marks_what_was_only_said
    }
    bridge {
        a_service_ref_says_why_it_fails_and_its_gate_waits_for_every_gateway
        publish_needs_consent_takes_over_nothing_and_leaves_nothing_behind
        a_gateway_goes_only_to_an_address_of_a_pod_in_the_services_namespace
        a_node_opens_only_the_ports_that_a_published_service_lists
    }
    chart {
        it_renders_the_same_bytes_twice_and_names_a_bad_value
        the_api_server_takes_each_set_of_values_and_a_relay_follows_its_load_balancer
    }
    clones {
        the_first_keeps_its_address_while_it_lives_and_a_restart_is_not_refused
    }
    console {
        it_shows_a_live_network_offers_a_policy_keeps_names_as_text_and_outlasts_the_api
        it_stays_readable_at_a_thousand_members_and_keeps_strangers_out
    }
    crash {
        a_lost_node_is_out_of_everything_within_ten_seconds_and_a_relay_that_is_only_cut_off_stays
    }
    devices {
        one_behind_nat_is_a_member_with_names_services_subnets_and_an_exit_node
        it_is_held_to_its_address_network_and_policies_and_its_removal_or_expiry_ends_its_traffic
        its_connections_outlast_a_drained_frozen_or_killed_gateway_a_relays_restart_and_roaming
        strangers_get_only_cookies_and_then_a_rate_limit_while_a_device_still_connects
        the_code_holds_the_file_no_private_key_is_sent_and_a_bad_key_is_refused_by_name
        a_file_dials_the_load_balancer_and_none_is_printed_before_that_has_an_address
    }
    diagnosis {
        why_and_doctor_name_what_is_broken_and_its_cure
        each_fault_of_the_table_is_named_and_all_is_green_before_and_after
    }
    discovery {
        by_lease_the_service_lists_the_live_relays_on_its_port_and_a_draining_one_leaves_first
        by_count_a_relay_displaces_the_dead_and_a_failed_read_overwrites_nothing
    }
    dns {
        services_and_members_resolve_over_udp_and_tcp_and_follow_changes
        spec_dns_is_applied_and_other_names_resolve_as_before
        an_agent_whose_own_server_comes_first_can_still_resolve_its_relay
        it_serves_where_it_is_told_or_beside_another_server
        systemd_resolved_gets_the_zone_of_each_network_and_forgets_it
        with_an_exit_node_every_query_goes_through_it_in_both_modes
        the_networks_names_and_addresses_never_reach_the_hosts_servers
        an_exposed_server_answers_a_stranger_with_no_more_than_it_has_sent
        a_file_without_an_owner_is_managed_for_musl_several_networks_containers_and_a_crash
        the_hosts_own_names_depend_neither_on_the_networks_servers_nor_on_where_the_agent_is_listed
        the_file_is_left_alone_beside_a_kubelet_or_a_local_server_or_if_it_is_read_only
        resolvconf_and_network_manager_list_the_agent_and_keep_the_hosts_servers
    }
    documents {
        every_link_in_the_manual_leads_to_a_page_and_a_heading
        the_api_server_takes_every_manifest_in_the_manual_and_the_examples
    }
    edits {
        each_is_undone_and_leaves_no_orphan_also_if_no_manager_ran_at_the_time
    }
    endings {
        a_lost_endpoint_fails_only_the_requests_of_its_first_three_seconds_whoever_chooses
        a_stop_waits_for_connections_that_are_forwarded_routed_or_proxied
    }
    exposure {
        relays_get_lasting_node_ports_and_on_k3s_distinct_ports_and_keep_those_that_work
    }
    failover {
        a_transfer_arrives_intact_through_a_kill_a_blackhole_and_a_rolling_restart
        over_the_websocket_too_a_transfer_outlives_a_blackholed_relay
        members_talk_through_a_third_relay_and_else_at_the_one_that_both_reach
        from_one_far_address_an_agent_finds_the_two_nearest_relays
        a_draining_relay_turns_unready_then_asks_its_members_to_move_and_gives_up_its_lease_last
    }
    faults {
        a_seeded_run_of_changes_and_faults_loses_nothing
        a_backup_in_an_empty_cluster_gives_the_same_addresses_and_tokens_and_machines_return_untouched
        after_an_etcd_restore_all_roles_follow_the_restored_state_within_ten_seconds
    }
    fleet {
        members_of_different_relays_reach_and_name_each_other_and_move_without_the_api
        a_member_hears_of_a_peer_that_leaves_another_relay_and_cannot_pass_for_a_relay
        a_name_stays_with_its_holder_through_restarts_of_relays_and_passes_on_when_it_has_left
    }
    flows {
        they_name_both_ends_the_policy_and_the_real_destination_and_the_plugin_finds_them
        they_are_off_by_default_wait_through_a_relays_loss_and_cannot_be_forged
        a_reader_that_stalls_holds_no_traffic_up_and_a_gap_counts_what_is_lost
    }
    grants {
        a_policy_for_the_default_route_opens_and_reveals_only_public_addresses_through_exit_nodes
        public_ranges_need_egress_or_a_grant_that_names_them
        the_networks_token_gives_only_its_grant_and_no_name_that_a_policy_goes_by
        labels_are_not_trusted_while_any_credential_allows_any_value
    }
    hosts {
        random_pieces_of_host_state_come_back_under_traffic_and_nothing_leaks
        subnets_outlast_systemd_networkd_and_what_cannot_be_repaired_is_shown
        a_resolvectl_that_hangs_holds_up_neither_failover_nor_revocation_nor_repairs
        a_router_works_under_dockers_rules_in_both_kinds_of_iptables_and_leaves_them_as_they_were
        an_exit_node_works_under_ufw_and_names_any_other_firewall_that_is_in_its_way
        the_shipped_unit_runs_a_router_beside_docker_and_resolves_names
    }
    inspect {
        status_and_ping_show_direct_relayed_and_tcp_paths
    }
    liveness {
        a_silent_relay_turns_not_ready_and_is_then_collected
        a_renewal_within_the_grace_period_makes_it_ready_again
        a_deleted_lease_is_collected_at_once_and_no_other_lease_counts
        the_lease_namespace_is_an_option
        relays_without_a_lease_and_tunnels_without_a_relay_get_the_same_wait
        clock_skew_neither_removes_a_live_relay_nor_keeps_a_dead_one
        an_api_outage_never_removes_a_live_relay
    }
    logins {
        one_link_logs_people_in_by_browser_or_by_code_and_rules_decide_what_they_get
        a_session_renews_outlasts_an_outage_and_a_new_key_and_ends_with_a_removal
        a_revoked_user_loses_every_machine_until_they_authenticate_again
        each_kind_of_bad_token_is_refused_and_a_good_one_is_spent_on_one_key
        a_pod_of_another_cluster_joins_with_its_own_token
        a_provider_with_a_second_client_a_fixed_port_and_its_own_habits_works
    }
    manager {
        a_settled_cluster_sees_no_writes_but_lease_renewals_even_across_a_restart
        a_missing_crd_namespace_or_permission_is_one_line_and_heals
        an_object_that_cannot_be_read_affects_only_itself
        secrets_reach_no_log_event_or_metric
    }
    manifests {
        bad_ones_are_refused_with_the_field_named
        good_ones_apply_and_show_under_their_short_names
    }
    moves {
        an_agent_returns_through_any_relay_that_it_has_learned_of_even_after_a_restart
        an_agent_leaves_a_shared_address_for_the_relays_own_and_stays_if_a_firewall_hides_that
    }
    names {
        a_zones_names_go_only_to_its_servers_and_records_win_in_every_mode
        in_a_closed_network_a_zone_fails_at_once_and_a_record_is_hidden_with_its_service
        a_router_carries_its_names_wherever_they_lead_and_nothing_else
        a_routed_name_needs_a_grant_and_a_policy_and_leads_only_where_the_grant_allows
    }
    networks {
        each_gets_the_lowest_free_id_and_a_token_once
        a_prefix_in_status_is_adopted_unless_it_is_taken_or_malformed
        two_hundred_get_distinct_ids_though_the_manager_is_killed_midway
        deleting_one_revokes_its_token_at_once_and_frees_its_id_after_the_quarantine
        a_restore_with_new_uids_and_no_status_gives_the_same_id_and_token
    }
    node_proxy {
        udp_flows_move_exactly_when_they_are_stale
        it_follows_its_node_and_reports_its_health
        after_random_changes_the_kernel_holds_what_a_fresh_start_gives
        connections_and_affinity_outlast_a_restart_and_a_flush_is_undone
        every_kind_of_traffic_fares_as_with_kube_proxy
        beside_kube_proxy_each_serves_its_own
    }
    nodes {
        an_agent_joins_within_its_grant_and_shows_in_the_status
        without_a_network_joins_are_refused_and_a_condition_says_why
        max_agents_counts_enrolled_keys_whose_claims_outlast_the_quarantine
        of_keys_that_race_for_one_place_one_stays_enrolled
        after_a_restore_an_enrolled_machine_returns_with_its_old_files
        each_way_of_revoking_it_ends_its_traffic_within_two_seconds
        with_lifetimes_of_seconds_an_agent_stays_and_an_enrolled_one_returns
        entries_that_others_write_get_system_addresses_once_and_lose_them_with_their_place
        with_a_ttl_it_goes_after_its_agents_or_its_network_unless_it_never_connected
    }
    overload {
        strangers_get_no_reply_excess_is_refused_and_no_member_starves_the_others
    }
    packaging {
        cargo_accepts_the_git_repository_and_programs_from_the_packaged_crates_carry_a_page
        the_krew_manifest_lists_each_archive_with_its_checksum
        the_image_is_reproducible_and_holds_both_programs
    }
    packets {
        both_families_work_with_each_offload_on_and_off
        members_meet_from_behind_nat_over_ipv6_and_after_moving
        a_member_can_neither_reach_nor_name_another_network_even_at_the_same_address
        a_capture_at_the_relay_holds_no_plaintext
        a_transfer_goes_on_while_the_manager_and_the_api_server_are_stopped
        when_ipv4_runs_out_members_and_services_are_ipv6_only_until_an_address_is_free
    }
    path_mtu {
        a_connection_fills_jumbo_frames_and_survives_each_narrowing_of_its_path
        a_narrow_link_between_two_relays_sets_the_size
        a_router_passes_a_jumbo_paths_data_on_in_the_senders_own_segments
        userspace_mode_fills_jumbo_frames_on_each_of_its_threads
    }
    paths {
        behind_port_preserving_nats_members_go_direct_and_fall_back_when_that_fails
        behind_port_randomising_nats_members_stay_relayed_and_work
        revoking_a_member_ends_its_direct_traffic_within_two_seconds
        with_udp_blocked_data_goes_over_the_websocket_and_returns_to_udp
        a_member_that_can_reach_only_an_https_proxy_joins_and_sends_through_it
        the_survey_of_relays_goes_through_the_https_proxy_too
        a_path_with_a_small_mtu_and_no_icmp_works_and_may_shrink_in_use
        an_agent_whose_address_changes_carries_on
        on_a_link_with_an_mtu_of_1280_datagrams_are_only_halved
        a_path_never_leads_through_a_vxlan_or_a_wireguard_link_that_runs_over_the_tunnel
    }
    peer_proxy {
        a_join_reaches_the_relay_that_serves_its_network_and_discovery_shows_what_a_credential_covers
        another_version_is_proxied_by_the_decision_table_and_a_deleted_network_is_excluded
    }
    platforms {
        it_installs_and_upgrades_on_gke_and_aks_and_says_what_cilium_breaks
    }
    plugin {
        each_command_does_its_job_on_a_working_cluster
    }
    pods {
        injected_pods_and_outside_machines_reach_each_other_in_both_modes
        an_upgrade_keeps_everything_an_uninstall_blocks_nothing_and_a_reinstall_finds_it_all
        a_deployment_joins_a_network_and_a_member_the_cluster_with_no_sidecar
        a_device_runs_its_printed_file_through_an_upgrade_a_restore_and_the_loss_of_its_gateways_node
        a_managed_proxy_serves_https_through_rollouts_names_its_callers_and_keeps_to_policy
        the_getting_started_page_works_as_written
        the_log_alone_says_which_person_pod_and_device_connected_to_the_database
        no_request_fails_in_a_drain_an_upgrade_or_a_rollout_nor_from_three_seconds_after_a_nodes_loss
        machines_outlive_the_move_of_both_relays_and_a_draining_one_waits_for_a_slow_successor
    }
    policy {
        the_receiver_enforces_it_on_every_path_in_both_modes_and_at_routers_and_gateways
        a_change_ends_the_flows_that_it_no_longer_allows_with_no_manager_and_across_relays
        a_member_learns_only_of_those_that_a_policy_joins_it_to_and_conditions_say_what_is_amiss
    }
    protocol {
        a_join_is_refused_with_its_reason
        a_member_gets_a_snapshot_then_changes_and_peers_only_on_request
        a_datagram_counts_only_from_a_bound_address_and_stays_in_its_network
    }
    proxies {
        envoy_serves_http_grpc_and_tcp_from_members_and_follows_them
        a_change_wakes_only_the_streams_of_the_proxies_that_use_it
        an_envoy_whose_lan_overlaps_the_network_is_given_no_ipv4_address
        the_networks_ca_issues_and_renews_within_its_domains_and_cert_manager_is_asked_for_the_rest
        an_envoy_follows_a_new_ca_of_the_xds_server_without_a_restart
        tls_needs_the_secrets_consent_and_a_rejected_update_is_a_condition
        on_sigterm_it_serves_for_the_minimum_and_waits_for_connections_up_to_the_timeout
        a_credential_yields_only_its_own_proxys_configuration
        a_replica_keeps_its_address_across_managers_and_leaves_no_ghost
    }
    relay {
        it_writes_its_objects_restores_them_and_takes_them_along
        a_restart_updates_its_relay_and_members_return_with_their_connections
        of_two_with_one_name_the_older_stands_down_and_sends_its_members_on
        its_network_selector_decides_who_joins_and_who_stays
        revoking_the_token_or_deleting_the_network_ends_its_members_traffic
        addresses_per_credential_are_limited_and_freed_after_the_quarantine
        a_network_made_again_with_a_smaller_range_gives_its_members_new_addresses
        a_damaged_ca_does_not_stop_a_revocation
        a_finalizer_keeps_neither_a_deleted_services_name_nor_a_deleted_networks_members
        its_account_can_read_no_secret_but_its_certificate
    }
    replicas {
        only_the_leader_acts_and_it_hands_over_within_two_seconds
        freezing_and_killing_the_leader_under_churn_yields_no_duplicate_address
    }
    revocation {
        one_key_is_barred_for_good_and_its_token_replaced_while_the_other_enrolments_carry_on
        deleting_an_enrolment_ends_its_access_and_its_token_cannot_enrol_it_again_even_with_no_manager
        every_way_of_revoking_resets_connections_at_peers_and_a_disconnection_does_not
    }
    routes {
        subnets_are_opt_in_the_longest_prefix_wins_and_a_second_router_takes_over
        the_lans_routes_take_neither_the_overlay_nor_a_subnet_and_a_subnet_without_a_router_is_refused
        an_exit_node_carries_public_addresses_only_and_its_loss_lets_nothing_out
        no_lost_rule_and_no_route_from_the_lan_takes_traffic_around_an_exit_node
        with_an_exit_node_connections_from_outside_direct_paths_and_a_pods_cluster_work
        a_router_keeps_its_own_range_out_of_the_network_and_a_wider_one_stands_in_for_it
        a_neighbour_reaches_no_overlay_address_and_calls_members_only_without_masquerading
        a_router_forwards_only_for_its_routes_and_restores_the_setting_unless_others_need_it
        a_node_admits_its_own_pods_and_host_and_no_other_machine_and_their_connections_outlast_it
    }
    services {
        usable_members_of_the_network_are_its_endpoints
        a_missing_network_keeps_the_endpoints_as_they_were
        a_stored_selector_that_is_null_empty_or_malformed_clears_the_endpoints
        a_relabelled_tunnel_leaves_one_service_and_enters_another_and_wakes_no_third
        a_hostname_stays_with_its_holder
        a_large_one_coalesces_its_status_and_rewrites_one_slice_per_change
        slices_that_the_api_server_refuses_show_in_the_conditions
        a_name_too_long_for_a_label_still_gets_slices
    }
    setup {
        the_demo_works
        without_namespaces_the_demo_falls_back_and_leaves_nothing_behind
        a_restriction_on_user_namespaces_is_named
    }
    stored {
        resources_secrets_and_state_directories_of_the_first_release_open_whole
    }
    strangers {
        idle_connections_at_any_stage_and_from_any_number_of_addresses_keep_nobody_out
        the_answers_for_a_network_that_exists_and_for_one_that_does_not_are_alike
    }
    tokens {
        one_verifies_from_every_replica_across_a_restart_and_a_key_rotation
        one_is_reissued_by_timer_before_it_expires
        expired_unsigned_wrong_key_and_wrong_subject_ones_are_refused
    }
    tools {
        a_bare_binary_is_downloaded_once
        an_archive_member_is_downloaded_once
        a_wrong_checksum_installs_nothing
        a_published_checksum_is_verified
        a_tool_on_path_is_used_only_while_it_fits
        a_changed_pin_reinstalls
        a_dangling_link_is_repaired
        tools_of_one_conda_package_share_its_installation
        debians_cni_plugins_are_found_whether_or_not_a_dependency_is_unpacked_too
        a_failing_micromamba_falls_back_to_the_download
        installer_errors_name_their_cause
    }
    trust {
        after_a_deletion_neither_relays_nor_told_agents_accept_the_old_certificate_or_ca
        after_a_deletion_envoys_files_and_the_api_server_no_longer_trust_the_old_certificate
    }
    userspace {
        the_proxy_reaches_members_and_the_host_and_leaks_nothing
        ports_are_forwarded_and_exposed_and_no_others
        a_gateway_carries_the_largest_datagrams
        the_networks_dns_servers_are_asked_by_address_by_virtual_ip_and_on_the_member_itself
        streams_arrive_whole_even_under_loss_and_a_reset_stays_a_reset
        bad_flags_are_one_line_and_nothing_is_dialled_before_the_first_join
        a_host_serves_only_the_agents_user_unless_told_and_a_pod_serves_all
        members_do_not_reach_an_exposed_server_from_loopback
        a_stop_delivers_what_was_written_and_waits_for_no_idle_connection
    }
    vips {
        they_last_and_balance_by_affinity_zone_and_node_in_both_modes
        a_member_is_ready_by_its_health_check_and_a_udp_flow_leaves_one_that_goes
        a_rolling_restart_under_load_fails_no_request_and_open_connections_finish
    }
    wireguard {
        either_side_can_start_the_handshake_and_packets_flow_both_ways
        a_forged_inner_source_is_dropped
    }
};
