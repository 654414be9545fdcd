-- Quota is held by grants, and money is charged by pods on nodes. Earlier releases charged by
-- grants: those rows stay as they are, and count beside the new ones.

-- What one pod requested of its node over a span of time. A resize starts a new row.
CREATE TABLE charges (
    cluster       text NOT NULL,
    -- The pod's UID. For a grant that was open at the cut-over, its job's UID and its number.
    id            text COLLATE "C" NOT NULL,
    started_at    timestamptz NOT NULL,
    -- Null while it goes on. A row that has ended never changes but for `billed_until`.
    ended_at      timestamptz,
    -- Both null for such a grant.
    pod           text,
    node          text,
    -- The job, and the number of its grant or 0.
    uid           text COLLATE "C" NOT NULL,
    number        bigint NOT NULL,
    namespace     text NOT NULL,
    namespace_uid text NOT NULL,
    name          text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    labels        jsonb NOT NULL,
    queue         text,
    flavor        text,
    resources     jsonb NOT NULL,
    nanos         jsonb NOT NULL,
    billed_until  timestamptz NOT NULL,
    PRIMARY KEY (cluster, id, started_at)
);

CREATE INDEX charges_by_end ON charges (cluster, coalesce(ended_at, 'infinity'));
CREATE INDEX charges_by_job ON charges (cluster, uid);
CREATE INDEX charges_unbilled ON charges (cluster) WHERE billed_until IS DISTINCT FROM ended_at;

-- How far each cluster's meter has got. It is written in one transaction with the charges.
CREATE TABLE meters (
    cluster    text PRIMARY KEY,
    -- A new leader changes the first, and a restored backup lowers the second.
    epoch      bigint NOT NULL DEFAULT 0,
    writes     bigint NOT NULL DEFAULT 0,
    -- An earlier release has charged by grants, and the cut-over to pods is still to come.
    by_grants  boolean NOT NULL DEFAULT false,
    -- The last cut-over. No pod is charged for the time before it.
    since      timestamptz,
    -- The open charges are known to have lasted until then.
    seen_at    timestamptz,
    -- Where the watch of pods resumes.
    position   jsonb NOT NULL DEFAULT '{}',
    -- Since when a queue has covered each namespace.
    covered    jsonb NOT NULL DEFAULT '{}'
);
INSERT INTO meters (cluster, by_grants) SELECT cluster, true FROM ledger_epochs;

-- A grant that is not charged has no `billed_until` and no `nanos`. An earlier release then neither
-- counts it nor sends usage events for it.
ALTER TABLE grants ALTER billed_until DROP NOT NULL;
DROP INDEX grants_unbilled;
CREATE INDEX grants_unbilled ON grants (cluster)
    WHERE billed_until IS DISTINCT FROM ended_at AND billed_until IS NOT NULL;

-- An earlier release writes `nanos` again when it ends a grant.
CREATE FUNCTION slipway_keep_uncharged() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.nanos := '{}';
    RETURN NEW;
END $$;

CREATE TRIGGER keep_uncharged BEFORE UPDATE ON grants
    FOR EACH ROW WHEN (NEW.billed_until IS NULL) EXECUTE FUNCTION slipway_keep_uncharged();

-- After a rollback, the next upgrade needs a cut-over of its own.
CREATE FUNCTION slipway_note_charged_grants() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO meters (cluster, by_grants)
    SELECT DISTINCT cluster, true FROM added WHERE billed_until IS NOT NULL
    ON CONFLICT (cluster) DO UPDATE SET by_grants = true WHERE NOT meters.by_grants;
    RETURN NULL;
END $$;

CREATE TRIGGER note_charged AFTER INSERT ON grants REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_note_charged_grants();

-- Each charge goes into the totals once, when it ends. They take the columns that grants have too.
CREATE FUNCTION slipway_count_charges() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        PERFORM slipway_roll_up_usage(ARRAY(
            SELECT jsonb_populate_record(NULL::grants, to_jsonb(c))
            FROM added AS c WHERE ended_at IS NOT NULL));
    ELSE
        PERFORM slipway_roll_up_usage(ARRAY(
            SELECT jsonb_populate_record(NULL::grants, to_jsonb(c))
            FROM added AS c
            WHERE ended_at IS NOT NULL AND (cluster, id, started_at) NOT IN (
                SELECT cluster, id, started_at FROM removed WHERE ended_at IS NOT NULL)));
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER count_new AFTER INSERT ON charges REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_count_charges();
CREATE TRIGGER count_ended AFTER UPDATE ON charges REFERENCING OLD TABLE AS removed NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_count_charges();

-- Who created each object, as the API server said. It arrives before its job, if one ever does.
CREATE TABLE submitters (
    cluster      text NOT NULL,
    uid          text COLLATE "C" NOT NULL,
    username     text NOT NULL,
    submitted_at timestamptz NOT NULL,
    -- When pruning last let it stay. Null once it has usage, with which it stays for good.
    checked_at   timestamptz DEFAULT now(),
    PRIMARY KEY (cluster, uid)
);
CREATE INDEX submitters_unused ON submitters (cluster, checked_at) WHERE checked_at IS NOT NULL;

-- All that is charged, whichever release wrote it.
CREATE VIEW all_charges AS
SELECT c.*, coalesce(of_job.username, of_pod.username) AS username
FROM (SELECT cluster, uid, namespace, namespace_uid, name, api_version, kind, labels, queue, flavor,
             pod, CASE WHEN pod IS NOT NULL THEN id END AS pod_uid, node, resources, nanos,
             started_at, ended_at
      FROM charges
      UNION ALL
      SELECT cluster, uid, namespace, namespace_uid, name, api_version, kind, labels, queue, flavor,
             NULL, NULL::text COLLATE "C", NULL, resources, nanos, started_at, ended_at
      FROM grants WHERE billed_until IS NOT NULL) AS c
LEFT JOIN submitters AS of_job ON (of_job.cluster, of_job.uid) = (c.cluster, c.uid)
-- A pod group is no object, so each of its pods has its own.
LEFT JOIN submitters AS of_pod ON (of_pod.cluster, of_pod.uid) = (c.cluster, c.pod_uid);

CREATE VIEW slipway_usage AS
SELECT cluster, uid, namespace, name, api_version, kind, labels, username, queue, flavor, pod,
       pod_uid, node, resources,
       (SELECT coalesce(jsonb_object_agg(key, trim_scale(value::numeric * 1e-9)), '{}')
        FROM jsonb_each_text(nanos)) AS amounts,
       started_at, ended_at,
       date_part('epoch', greatest(coalesce(ended_at, now()) - started_at, '0')) AS seconds
FROM all_charges;
