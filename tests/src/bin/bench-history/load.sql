-- Adds the jobs numbered $1 to $2, of a round that spreads those from $3 to $4 over 90 days. Each
-- has its events, its charge, and an attempt if it failed, unless $6 asks for the jobs alone. The last
-- 500 of the first round still run. A fifth have a pipeline's recurring name, and the rest one like
-- `llama-7b-train-wiki-x7k2p`. Only the first 30 have a `y`.
WITH made AS (
    SELECT n, md5(n::text)::uuid::text AS uid, 'team-' || team AS namespace,
           (ARRAY['PyTorchJob', 'TFJob', 'MPIJob', 'JAXJob'])[CASE WHEN dice % 10 < 7 THEN 1
                                                                   ELSE dice % 10 - 5 END] AS kind,
           CASE WHEN n <= 30 THEN 'yolo-train-coco-' || ending
                WHEN dice / 7 % 5 = 0 THEN 'model-' || team || '-' || n % 5
                ELSE concat_ws('-',
                    (ARRAY['llama-7b', 'llama-70b', 'bert-base', 'bert-large', 'resnet50', 'vit-l16', 'gpt2',
                           't5-small', 'whisper', 'mistral', 'clip', 'ranker'])[1 + dice / 11 % 12],
                    (ARRAY['eval', 'pretrain', 'train', 'train', 'train'])[1 + dice / 13 % 5],
                    (ARRAY['wiki', 'c4', 'imagenet', 'coco', 'squad', 'clicks'])[1 + dice / 17 % 6], ending)
           END AS name,
           'queue-' || team % 4 AS queue,
           CASE WHEN $3 = 1 AND n > $4 - 500 THEN 'Running'
                WHEN dice / 10 % 10 = 0 THEN 'Failed' ELSE 'Succeeded' END AS phase,
           jsonb_build_object('app', 'app-' || dice / 100 % 10, 'sweep', 'sweep-' || n / 200) AS labels,
           'node-' || dice / 1000 % 50 AS node, created,
           created + interval '1s' * power(2, dice % 97 / 10.0) AS started,
           created + interval '1s' * (power(2, dice % 97 / 10.0) + power(2, dice % 89 / 8.0)) AS finished
    FROM generate_series($1::bigint, $2::bigint) AS n,
         LATERAL (SELECT hashint8(n) & 2147483647 AS dice, (hashint8(n * 31) & 2147483647) % 20 AS team,
                         now() - interval '1h' - interval '90d' * (($4 - n)::float8 / ($4 - $3 + 1))
                             AS created,
                         translate(left(md5('name' || n), 5), '013ae', 'kpxwz') AS ending) AS drawn
), jobs AS (
    INSERT INTO jobs (cluster, uid, namespace, namespace_uid, name, api_version, kind, phase, reason,
                      message, labels, queue, resources, details, pods, retries, created_at,
                      started_at, first_started_at, finished_at, deleted_at, version, transition,
                      sequence, cause)
    SELECT 'default', uid, namespace, $5::jsonb->>namespace, name, 'kubeflow.org/v1', kind, phase,
           phase, 'The job is ' || phase || '.', labels, queue, '{"cpu": "8", "memory": "32Gi"}', '{}',
           '{"desired": 4, "active": 0, "succeeded": 4, "failed": 0}', 0, created, started, started,
           CASE WHEN phase <> 'Running' THEN finished END,
           CASE WHEN phase <> 'Running' THEN finished END, 3, 3,
           CASE WHEN phase = 'Running' THEN 2 ELSE 4 END,
           CASE WHEN phase = 'Failed' THEN jsonb_build_object(
               'category', 'Program', 'summary', 'Replica worker-0 exited with code 1.',
               'attempt', jsonb_build_object(
                   'role', 'Worker', 'index', 0, 'number', 1, 'pod', name || '-worker-0',
                   'node', node, 'outcome', 'Failed', 'finishedAt', finished)) END
    FROM made
), attempts AS (
    INSERT INTO attempts (cluster, uid, role, replica, number, pod, node, outcome, exit_code, reason,
                          message, started_at, finished_at)
    SELECT 'default', uid, 'Worker', 0, 1, name || '-worker-0', node, phase, 1, 'Error', '', started,
           finished
    FROM made WHERE phase = 'Failed' AND NOT $6
), charges AS (
    INSERT INTO charges (cluster, id, pod, node, uid, number, namespace, namespace_uid, name,
                         api_version, kind, labels, queue, resources, nanos, started_at, ended_at,
                         billed_until)
    SELECT 'default', uid, name || '-worker-0', node, uid, 1, namespace, $5::jsonb->>namespace, name,
           'kubeflow.org/v1', kind, labels, queue, '{"cpu": "8", "memory": "32Gi"}',
           '{"cpu": 8e9, "memory": 34359738368e9}', started,
           CASE WHEN phase <> 'Running' THEN finished END, finished
    FROM made WHERE NOT $6
), events AS (
    INSERT INTO events (cluster, id, subject, payload, uid, sequence, recorded_at, cursor)
    SELECT 'default', uid || '-' || event,
           concat_ws('.', 'slipway.events.v1', namespace, lower(kind), name, event),
           concat('{"specversion":"1.0","id":"', uid, '-', event, '","source":"/slipway/default",',
                  '"type":"dev.slipway.job.', event, '","subject":"', namespace, '/', kind, '/', name,
                  '","time":', to_json(at), ',"datacontenttype":"application/json","data":{',
                  '"cluster":"default","namespace":"', namespace, '","name":"', name, '","uid":"', uid,
                  '","apiVersion":"kubeflow.org/v1","kind":"', kind, '","sequence":', sequence,
                  ',"phase":"', after, '","reason":"","message":"","queue":"', queue, '","labels":',
                  labels, ',"resources":{"cpu":"8","memory":"32Gi"}}}'),
           uid, sequence, at, 4 * (n - 1) + sequence
    FROM made, LATERAL (VALUES (1, 'created', 'Pending', created), (2, 'running', 'Running', started),
                               (3, lower(phase), phase, finished), (4, 'deleted', phase, finished))
                       AS step(sequence, event, after, at)
    WHERE (phase <> 'Running' OR sequence <= 2) AND NOT $6
)
INSERT INTO outbox (cluster, numbered, published) VALUES ('default', 4 * $2, 4 * $2)
ON CONFLICT (cluster) DO UPDATE SET numbered = 4 * $2, published = 4 * $2
