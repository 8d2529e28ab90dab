"""The journal's tables. Numbers are little-endian and in row-major order: doubles, or 32-bit indices and ids."""

APPLICATION_ID = int.from_bytes(b"LPGD", "big")

# Each script takes a journal to the next format, and a new journal runs them all. A released one is never edited.
MIGRATIONS = (
    f"""
CREATE TABLE models (                  -- a key comes again when a spot-check finds a change
    id INTEGER PRIMARY KEY, key TEXT NOT NULL
);
CREATE TABLE batches (
    id INTEGER PRIMARY KEY, model INTEGER NOT NULL, keys BLOB NOT NULL,
    offsets BLOB,                      -- trajectories: where each call's lines begin
    failures TEXT,                     -- JSON: [position, kind, message] for each
    retry INTEGER NOT NULL DEFAULT 0,  -- 1: the failures are no longer replayed
    columns INTEGER NOT NULL, vals BLOB NOT NULL, jacobians BLOB
);
CREATE TABLE samples (                 -- a few calls in full, for the spot-check
    id INTEGER PRIMARY KEY, model INTEGER NOT NULL,
    x BLOB NOT NULL, theta BLOB NOT NULL, along BLOB, lines INTEGER NOT NULL, vals BLOB NOT NULL
);
CREATE TABLE fits (
    id INTEGER PRIMARY KEY, model_key TEXT NOT NULL, key TEXT NOT NULL, width INTEGER NOT NULL,
    calls INTEGER NOT NULL DEFAULT 0   -- started, over all its runs
);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, fit INTEGER NOT NULL,
    restart INTEGER NOT NULL,          -- 1: the solver began again here
    tolerance REAL NOT NULL,           -- what it was working to when it came here
    theta BLOB NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
""",
    """
CREATE TABLE arrays (                  -- thetas and trajectories, which many batches share
    id INTEGER PRIMARY KEY,
    base INTEGER, positions BLOB,      -- if given, this is that array with `vals` at these positions
    vals BLOB NOT NULL
);
CREATE TABLE results (                 -- which fit wrote a result.json, by the digest of that file
    digest BLOB NOT NULL, fit INTEGER NOT NULL, model INTEGER NOT NULL,
    format INTEGER NOT NULL            -- of the journal at that time
);
ALTER TABLE batches ADD COLUMN x BLOB;              -- NULL in a batch of format 1, which has its keys alone
ALTER TABLE batches ADD COLUMN thetas BLOB;         -- ids of arrays
ALTER TABLE batches ADD COLUMN theta_index BLOB;    -- NULL if there is one theta
ALTER TABLE batches ADD COLUMN along BLOB;          -- trajectories: the id of an array for each call
ALTER TABLE batches ADD COLUMN repeat INTEGER;
ALTER TABLE fits ADD COLUMN earlier INTEGER;        -- the last batch that its solver was handed; NULL in format 1
ALTER TABLE steps ADD COLUMN earlier INTEGER;       -- the same, for a restart
""",
    """
CREATE TABLE files (                   -- what a Python model read without listing it
    model INTEGER NOT NULL, name BLOB NOT NULL,
    digest TEXT,                       -- NULL if the model turned out to write it
    PRIMARY KEY (model, name)
);
""",
)
FORMAT = len(MIGRATIONS)
