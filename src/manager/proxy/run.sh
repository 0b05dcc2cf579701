#!/usr/bin/env bash
# Runs Envoy with the bootstrap file beside this one, and drains it on SIGTERM. Arguments go on to Envoy.
# Envoy takes its drain time only as a flag, and exits at once on SIGTERM, so xDS cannot do this.
drain_timeout=@DRAIN_TIMEOUT@
minimum_drain_time=@MINIMUM_DRAIN_TIME@

# Envoy's images have bash, but no curl.
admin() (
    exec 3<>/dev/tcp/127.0.0.1/9901 &&
        printf '%s HTTP/1.1\r\nHost: admin\r\nContent-Length: 0\r\nConnection: close\r\n\r\n' "$1" >&3 && cat <&3
)

has_connections() {
    admin 'GET /stats?filter=downstream_cx_active' | grep -v '^listener\.admin' | grep -q '^listener\..*: [1-9]'
}

drain() {
    trap '' TERM INT
    admin 'POST /drain_listeners?graceful' >/dev/null
    sleep "$drain_timeout" &
    local deadline=$!
    sleep "$minimum_drain_time"
    while kill -0 "$deadline" 2>/dev/null && has_connections; do sleep 0.2; done
    kill -KILL "$deadline" 2>/dev/null
    kill "$envoy"
    wait "$envoy"
    exit
}

# This has Envoy follow the CAs in xds-ca.json. The folder goes by a descriptor, so its path needs no quoting in JSON.
bootstrap() {
    local source='"sds_config": {"path_config_source": {"path": "/dev/fd/9/xds-ca.json", "watched_directory": {"path": "/dev/fd/9"}}},'
    [[ -e /dev/fd/9/xds-ca.json ]] || source=
    sed "s|\"validation_context_sds_secret_config\": *{|&$source|" /dev/fd/9/envoy.json
}

exec 9<"$(dirname "$0")"
exec 8< <(bootstrap)
"${ENVOY:-envoy}" --config-path /dev/fd/8 --service-node "${REPLICA_NAME:-$HOSTNAME}" \
    --drain-time-s "$drain_timeout" --drain-strategy immediate --disable-hot-restart "$@" &
envoy=$!
trap drain TERM INT
wait "$envoy"
