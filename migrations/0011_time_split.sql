-- Where each job's time has gone. Earlier jobs get none: their events say neither when they started
-- under no queue, nor when they fell silent.
ALTER TABLE jobs
    ADD clock jsonb,
    -- The clock counts only while this equals `sequence`, which an earlier release moves on alone.
    ADD clock_sequence bigint;
CREATE INDEX jobs_losing_time ON jobs (cluster)
    WHERE clock #>> '{state,cause}' IS NOT NULL AND clock_sequence = sequence;

-- The clock's totals, with the present span up to now.
CREATE FUNCTION slipway_time_split(clock jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN clock #>> '{state,activity}' IS NULL THEN clock->'ended'
                ELSE clock->'ended' || jsonb_build_object(
                    clock #>> '{state,activity}' || 'Seconds',
                    (clock->'ended'->>(clock #>> '{state,activity}' || 'Seconds'))::float8
                        + greatest(0, date_part('epoch', now() - (clock->>'since')::timestamptz)))
           END
$$;

-- The spans that have ended. Like charges, which they divide, they outlive their jobs.
CREATE TABLE time_spans (
    cluster  text NOT NULL,
    uid      text COLLATE "C" NOT NULL,
    began    timestamptz NOT NULL,
    ended    timestamptz NOT NULL,
    activity text NOT NULL,
    -- Null for `running`.
    cause    text,
    -- The node whose failure led to a restart.
    culprit  text,
    -- It is lost time that `loss_rollups` does not count yet.
    pending  boolean NOT NULL,
    PRIMARY KEY (cluster, uid, ended)
);
CREATE INDEX time_spans_pending ON time_spans (cluster, ended) WHERE pending;

CREATE VIEW open_time_spans AS
SELECT cluster, uid, (clock->>'since')::timestamptz AS began, timestamptz 'infinity' AS ended,
       clock #>> '{state,activity}' AS activity, clock #>> '{state,cause}' AS cause,
       clock #>> '{state,node}' AS culprit
FROM jobs WHERE clock_sequence = sequence AND clock #>> '{state,activity}' IS NOT NULL;

-- Divides a stretch of time among a job's activities. What no span covers has the empty one.
-- Parameters share one collation, so each comparison names that of its index.
CREATE FUNCTION slipway_activities(of_cluster text, of_job text, since timestamptz, until timestamptz)
RETURNS TABLE (activity text, seconds numeric) LANGUAGE sql STABLE ROWS 3 AS $$
    WITH covered AS (
        SELECT activity, extract(epoch FROM least(ended, until) - greatest(began, since))::numeric
                   AS seconds
        FROM (SELECT activity, began, ended FROM time_spans
              WHERE cluster = of_cluster COLLATE "default" AND uid = of_job COLLATE "C"
                AND ended > since AND ended < until
              UNION ALL
              (SELECT activity, began, ended FROM time_spans
               WHERE cluster = of_cluster COLLATE "default" AND uid = of_job COLLATE "C"
                 AND ended >= until
               ORDER BY ended LIMIT 1)
              UNION ALL
              SELECT activity, began, ended FROM open_time_spans
              WHERE cluster = of_cluster COLLATE "default" AND uid = of_job COLLATE "C") AS spans
        WHERE began < until)
    SELECT * FROM covered
    UNION ALL
    SELECT '', extract(epoch FROM until - since)::numeric - coalesce(sum(seconds), 0) FROM covered
    HAVING extract(epoch FROM until - since)::numeric <> coalesce(sum(seconds), 0)
$$;

-- The GPUs that a job's pods had on nodes during a stretch of time, one row for each charge and
-- resource: one named like `nvidia.com/gpu`, or of a device class named like `gpu.nvidia.com`.
CREATE FUNCTION slipway_gpus_held(of_cluster text, of_job text, since timestamptz, until timestamptz)
RETURNS TABLE (namespace text, namespace_uid text, api_version text, kind text, queue text,
               gpus numeric, held_from timestamptz, held_until timestamptz)
LANGUAGE sql STABLE ROWS 2 AS $$
    SELECT namespace, namespace_uid, api_version, kind, coalesce(queue, ''), value::numeric / 1e9,
           greatest(started_at, since), least(ended_at, until)
    FROM (SELECT * FROM charges
          WHERE cluster = of_cluster COLLATE "default" AND uid = of_job COLLATE "C" OFFSET 0) AS c,
         jsonb_each_text(nanos)
    WHERE greatest(started_at, since) < least(ended_at, until) AND value::numeric > 0
      AND (key LIKE '%/gpu' OR key LIKE 'gpu.%.deviceclass.resource.k8s.io/devices')
$$;

-- The GPU time that was held and not run in, by hour and by day.
CREATE TABLE loss_rollups (
    cluster       text NOT NULL,
    period        text NOT NULL,
    start         timestamptz NOT NULL,
    namespace     text NOT NULL,
    namespace_uid text NOT NULL,
    api_version   text NOT NULL,
    kind          text NOT NULL,
    queue         text NOT NULL,
    cause         text NOT NULL,
    culprit       text NOT NULL,
    gpu_seconds   float8 NOT NULL,
    PRIMARY KEY (cluster, period, start, namespace, namespace_uid, api_version, kind, queue, cause,
                 culprit)
) WITH (fillfactor = 85);
