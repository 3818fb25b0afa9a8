-- What the migrations make. Written by `python -m tests.history.test_schema`.
CREATE TABLE resilience_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT resilience_version_pkc PRIMARY KEY (version_num)
);
CREATE TABLE resilience_calls (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
	id TEXT NOT NULL,
	namespace TEXT NOT NULL,
	status TEXT NOT NULL,
	agent TEXT NOT NULL,
	version TEXT NOT NULL,
	tenant TEXT NOT NULL,
	model TEXT NOT NULL,
	root_id TEXT NOT NULL,
	started BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	nanos BIGINT NOT NULL,
	attos BIGINT NOT NULL,
	streaming INTEGER NOT NULL,
	marks INTEGER NOT NULL,
	duration_ms DOUBLE NOT NULL,
	first_token_ms DOUBLE,
	seen DOUBLE,
	data TEXT NOT NULL
);
CREATE UNIQUE INDEX resilience_calls_id ON resilience_calls (id);
CREATE INDEX resilience_calls_started ON resilience_calls (namespace, started, seq, status, agent, version, tenant, model, streaming, nanos, duration_ms, input_tokens, output_tokens);
CREATE TABLE resilience_events (
	id TEXT NOT NULL,
	namespace TEXT NOT NULL,
	status TEXT NOT NULL,
	kind TEXT NOT NULL,
	name TEXT NOT NULL,
	agent TEXT NOT NULL,
	version TEXT NOT NULL,
	tenant TEXT NOT NULL,
	run_id TEXT NOT NULL,
	root_id TEXT NOT NULL,
	started BIGINT NOT NULL,
	marks INTEGER NOT NULL,
	duration_ms DOUBLE NOT NULL,
	seen DOUBLE,
	data TEXT NOT NULL,
	PRIMARY KEY (id)
);
CREATE INDEX resilience_events_started ON resilience_events (namespace, started, kind);
CREATE INDEX resilience_events_run_id ON resilience_events (run_id) WHERE run_id != '';
CREATE INDEX resilience_calls_root_id ON resilience_calls (root_id) WHERE root_id != '';
CREATE INDEX resilience_calls_seen ON resilience_calls (seen) WHERE seen IS NOT NULL;
CREATE INDEX resilience_events_root_id ON resilience_events (root_id) WHERE root_id != '';
CREATE INDEX resilience_events_seen ON resilience_events (seen) WHERE seen IS NOT NULL;
CREATE TABLE resilience_details (
	id TEXT NOT NULL,
	namespace TEXT NOT NULL,
	started BIGINT NOT NULL,
	data TEXT NOT NULL,
	PRIMARY KEY (id)
);
CREATE INDEX resilience_details_started ON resilience_details (namespace, started);
CREATE TABLE resilience_shares (
	id TEXT NOT NULL,
	model TEXT NOT NULL,
	attempt BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	nanos BIGINT NOT NULL,
	attos BIGINT NOT NULL,
	PRIMARY KEY (id, attempt)
)
 WITHOUT ROWID;
CREATE TABLE resilience_totals (
	namespace TEXT NOT NULL,
	tenant TEXT NOT NULL,
	agent TEXT NOT NULL,
	version TEXT NOT NULL,
	model TEXT NOT NULL,
	status TEXT NOT NULL,
	grain INTEGER NOT NULL,
	streaming INTEGER NOT NULL,
	bucket BIGINT NOT NULL,
	calls BIGINT NOT NULL,
	errors BIGINT NOT NULL,
	timeouts BIGINT NOT NULL,
	running BIGINT NOT NULL,
	streamed BIGINT NOT NULL,
	estimated BIGINT NOT NULL,
	unpriced BIGINT NOT NULL,
	cache_hits BIGINT NOT NULL,
	fallbacks BIGINT NOT NULL,
	retried BIGINT NOT NULL,
	first_tokens BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	nanos BIGINT NOT NULL,
	attos BIGINT NOT NULL,
	first_token_ms DOUBLE NOT NULL,
	duration_ms DOUBLE NOT NULL,
	PRIMARY KEY (namespace, grain, tenant, bucket, agent, version, model, status, streaming)
)
 WITHOUT ROWID;
CREATE TABLE resilience_progress (
	seq BIGINT NOT NULL
);
CREATE TABLE resilience_retention (
	namespace TEXT NOT NULL,
	keep_details_days INTEGER,
	keep_days INTEGER,
	PRIMARY KEY (namespace)
);
INSERT INTO resilience_version VALUES ('0001');
INSERT INTO resilience_progress VALUES (0);
