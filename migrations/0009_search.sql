-- Jobs' names, for finding any part of one. An index on `jobs` itself would be written again at
-- each change of phase; this table is written once for each job.
CREATE TABLE job_names (
    cluster    text NOT NULL,
    uid        text COLLATE "C" NOT NULL,
    namespace  text NOT NULL,
    name       text NOT NULL,
    created_at timestamptz NOT NULL
);

-- The five characters that start at each place in a name, in lower case, so that a shorter text
-- is a prefix of one. The namespace is one more term, which its capitals keep apart from the rest.
-- With only three, as in pg_trgm, too many names would share each term of a random ending.
-- The cost keeps the planner from working this out for each row of a scan.
CREATE FUNCTION slipway_name_terms(namespace text, name text) RETURNS tsvector
LANGUAGE sql IMMUTABLE STRICT COST 1000 AS $$
    SELECT array_to_tsvector(('NS' || namespace) || ARRAY(
        SELECT lower(substr(name, place, 5) COLLATE "C") FROM generate_series(1, length(name)) AS place))
$$;

CREATE FUNCTION slipway_add_names() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO job_names SELECT cluster, uid, namespace, name, created_at FROM added;
    RETURN NULL;
END $$;

CREATE FUNCTION slipway_remove_name() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM job_names WHERE uid = OLD.uid AND cluster = OLD.cluster;
    RETURN NULL;
END $$;

CREATE TRIGGER add_names AFTER INSERT ON jobs REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION slipway_add_names();
CREATE TRIGGER remove_name AFTER DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION slipway_remove_name();

INSERT INTO job_names SELECT cluster, uid, namespace, name, created_at FROM jobs;

-- The UID comes first, so that the planner never takes this index for a search.
ALTER TABLE job_names ADD PRIMARY KEY (uid, cluster);
-- Each search reads the whole pending list, so it is kept to 128 kB.
CREATE INDEX job_names_by_term ON job_names USING gin (slipway_name_terms(namespace, name))
    WITH (gin_pending_list_limit = 128);
