# Starts Postgres with the database and user `slipway`, as any user and on a read-only root.
set -eu
# A crash leaves this shell's PID in postmaster.pid, which Postgres would take for a live server.
export PG_GRANDPARENT_PID=$$

sql() {
  postgres --single -D "$1" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null
}

# Made aside and then moved, so that a start which is cut short leaves nothing half made.
if [ ! -d "$PGDATA" ]; then
  rm -rf "$PGDATA.new"
  initdb -D "$PGDATA.new" --username=slipway --encoding=UTF8 --no-locale \
    --auth-local=trust --auth-host=scram-sha-256
  echo "host all all all scram-sha-256" >>"$PGDATA.new/pg_hba.conf"
  echo "CREATE DATABASE slipway" | sql "$PGDATA.new"
  mv "$PGDATA.new" "$PGDATA"
fi
# The kubelet opens the volume to the pod's group, which Postgres refuses.
chmod 700 "$PGDATA"
# At every start, so that a new password takes only a restart.
echo "ALTER ROLE slipway PASSWORD '$POSTGRES_PASSWORD'" | sql "$PGDATA"
exec postgres -c listen_addresses='*' -c unix_socket_directories="$PGHOST" -c max_connections=200
