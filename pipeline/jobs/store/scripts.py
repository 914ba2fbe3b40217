"""The steps that Redis takes atomically. Each checks all that it depends on before it writes anything."""

# A heartbeat also gets the server's time, for an owner on another box to measure by.
_STAMP = """
local function stamp(job) redis.call('HSET', job, 'heartbeat_at', redis.call('TIME')[1]) end
"""

# A receipt is deleted only to make room. If it expired by the server's clock, a leap of that would delete them all.
# `weight` allows for the allocator, which rounds a size up by as much as a quarter, and for the entry around a text.
RECEIPT_FUNCTIONS = """
local function weight(size) return math.floor(size * 1.25) + 400 end

local function receipt(ledger, key)
    local expires = redis.call('ZSCORE', ledger, key)
    if expires and tonumber(expires) <= tonumber(redis.call('TIME')[1]) then return false end
    return redis.call('GET', key)
end

local function keep_receipt(ledger, key, text, seconds, most_bytes)
    local held = tonumber(redis.call('GET', ledger .. '-bytes') or 0) + weight(#text)
    local function drop(old)
        if redis.call('ZREM', ledger, old) == 1 then held = held - weight(redis.call('STRLEN', old)) end
        redis.call('DEL', old)
    end
    drop(key)
    while held > tonumber(most_bytes) do
        local oldest = redis.call('ZRANGE', ledger, 0, 0)[1]
        if oldest then drop(oldest) else held = weight(#text) break end
    end
    local now = redis.call('TIME')
    redis.call('SET', key, text)
    redis.call('ZADD', ledger, string.format('%d.%06d', now[1] + seconds, now[2]), key)
    redis.call('SET', ledger .. '-bytes', held)
end
"""

# Makes several commits in their order, and returns the outcome of each.
# KEYS: events, event count, event sizes, event bytes, receipts; then for each commit its job, its lease, and the keys
# that its plan names by number. ARGV: how many events to keep, the bytes for events and for receipts, the time; then
# for each commit its plan as JSON, and the new record or ''.
COMMIT = f"""{_STAMP}{RECEIPT_FUNCTIONS}
local keep_events, event_bytes, receipt_bytes, time = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local sizes, added = {{}}, 0

local function commit(plan, after, at)
    local job, lease = KEYS[at + 1], KEYS[at + 2]
    local rev, fence, prior = unpack(redis.call('HMGET', job, 'rev', 'fence', 'job'))
    if plan.fence and plan.fence ~= fence then return 'fenced' end
    if plan.receipt and receipt(KEYS[5], KEYS[at + plan.receipt[1]]) then return 'stale' end
    if plan.old_rev ~= rev then return 'stale' end
    if plan.room and redis.call('ZCARD', KEYS[at + plan.room[1]]) >= plan.room[2] then return 'full' end

    for _, entry in ipairs(plan.remove) do redis.call('ZREM', KEYS[at + entry[1]], entry[2]) end
    for _, entry in ipairs(plan.add) do redis.call('ZADD', KEYS[at + entry[1]], entry[3], entry[2]) end
    if plan.new_rev then redis.call('HSET', job, 'job', after, 'rev', plan.new_rev) end
    if plan.fields then
        for name, value in pairs(plan.fields) do redis.call('HSET', job, name, value) end
        if plan.fields.heartbeat then stamp(job) end
    end
    if plan.reserve then redis.call('SET', lease, plan.reserve[1], 'PX', plan.reserve[2]) end

    local values = {{}}
    for _, name in ipairs(redis.call('HKEYS', job)) do
        if string.sub(name, 1, 6) == 'value:' then values[#values + 1] = redis.call('HGET', job, name) end
    end
    if not plan.new_rev then
        redis.call('DEL', job, lease)
    elseif plan.released then
        redis.call('HDEL', job, 'fence', 'recipe', 'progress', 'heartbeat', 'heartbeat_at')
        redis.call('DEL', lease)
    end
    if plan.receipt then
        local text = plan.new_rev and after or prior
        keep_receipt(KEYS[5], KEYS[at + plan.receipt[1]], text, plan.receipt[2], receipt_bytes)
    end

    local before, recorded = prior or '', '[' .. table.concat(values, ',') .. ']'
    redis.call('XADD', KEYS[1], 'MAXLEN', '~', keep_events, '*', 'number', redis.call('INCR', KEYS[2]),
        'cause', plan.cause, 'user', plan.by[1], 'via', plan.by[2], 'prior', before, 'job', after, 'values', recorded,
        'time', time)
    sizes[#sizes + 1] = weight(#before + #after + #recorded)
    added = added + sizes[#sizes]
    return 'done'
end

local outcomes, at = {{}}, 5
for i = 5, #ARGV, 2 do
    local plan = cjson.decode(ARGV[i])
    outcomes[#outcomes + 1] = commit(plan, ARGV[i + 1], at)
    at = at + plan.keys
end
if added == 0 then return outcomes end

local count, held = redis.call('RPUSH', KEYS[3], unpack(sizes)), tonumber(redis.call('GET', KEYS[4]) or 0) + added
local too_large = held > event_bytes
while count > 1 and (held > event_bytes or count > tonumber(keep_events)) do
    count, held = count - 1, held - redis.call('LPOP', KEYS[3])
end
redis.call('SET', KEYS[4], held)
if too_large then redis.call('XTRIM', KEYS[1], 'MAXLEN', count) end
return outcomes
"""

# KEYS: job, lease, fence count, the station's active jobs. ARGV: job id, owner, milliseconds, and 1 if the job
# must have been this owner's last.
# Returns the new fencing token, or the milliseconds until it is worth asking again, or nothing.
CLAIM = """
if not redis.call('ZSCORE', KEYS[4], ARGV[1]) then return false end
if ARGV[4] == '1' and string.match(redis.call('HGET', KEYS[1], 'fence') or '', ':(.*)') ~= ARGV[2] then return false end
local owner = redis.call('GET', KEYS[2])
if owner and owner ~= ARGV[2] then return redis.call('PTTL', KEYS[2]) end
local fence = redis.call('INCR', KEYS[3]) .. ':' .. ARGV[2]
redis.call('HSET', KEYS[1], 'fence', fence)
redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[3])
return fence
"""

# KEYS: job, lease. ARGV: fence, owner, milliseconds, the rev that is needed or '', then fields and their values.
SAVE = f"""{_STAMP}
local rev, fence = unpack(redis.call('HMGET', KEYS[1], 'rev', 'fence'))
if fence ~= ARGV[1] then return 'fenced' end
if ARGV[4] ~= '' and ARGV[4] ~= rev then return 'stale' end
redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[3])
for i = 5, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
stamp(KEYS[1])
return 'done'
"""

# KEYS: receipts, recipes, then jobs. ARGV: for each job, the key of a receipt or ''.
# Returns whether there are recipes, then each job's record and receipt.
READ = f"""{RECEIPT_FUNCTIONS}
local found = {{redis.call('EXISTS', KEYS[2])}}
for i, key in ipairs(ARGV) do
    found[i + 1] = {{redis.call('HGET', KEYS[i + 2], 'job'), key ~= '' and receipt(KEYS[1], key)}}
end
return found
"""

# KEYS: jobs. ARGV: the one field that is wanted, or nothing for all. Returns the fields of each job that exists.
PAGE = """
local found = {}
for _, key in ipairs(KEYS) do
    local fields = ARGV[1] and {ARGV[1], redis.call('HGET', key, ARGV[1])} or redis.call('HGETALL', key)
    if fields[2] then found[#found + 1] = fields end
end
return found
"""

# KEYS: recipes. ARGV: id, JSON.
PUT_RECIPE = "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"

# KEYS: recipes, the recipe's offers. ARGV: id.
DELETE_RECIPE = "redis.call('DEL', KEYS[2]) return redis.call('HDEL', KEYS[1], ARGV[1])"

# KEYS: recipes, the ids that the gateway offered before. ARGV: gateway, the offers keys' prefix, then ids and JSON.
OFFER_RECIPES = """
for _, id in ipairs(redis.call('SMEMBERS', KEYS[2])) do
    redis.call('HDEL', ARGV[2] .. id, ARGV[1])
    local another = redis.call('HVALS', ARGV[2] .. id)[1]
    if another then redis.call('HSET', KEYS[1], id, another) else redis.call('HDEL', KEYS[1], id) end
end
redis.call('DEL', KEYS[2])
for i = 3, #ARGV, 2 do
    redis.call('HSET', ARGV[2] .. ARGV[i], ARGV[1], ARGV[i + 1])
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
    redis.call('SADD', KEYS[2], ARGV[i])
end
"""

# KEYS: jobs. ARGV: for each job, its fence and its fields as JSON.
FEED = """
for i, key in ipairs(KEYS) do
    if redis.call('HGET', key, 'fence') == ARGV[2 * i - 1] then
        for name, value in pairs(cjson.decode(ARGV[2 * i])) do redis.call('HSET', key, name, value) end
    end
end
"""
