-- HAProxy's hooks: which requests are let in, which replica gets each, and the metrics.
-- HAProxy's own JSON reader knows few escapes, and its own balancers cannot give each server another key.

-- Written by gateway_control.py.
local routes = dofile("routes.lua")

local INFERENCE = {
    ["/v1/chat/completions"] = true,
    ["/v1/completions"] = true,
    ["/v1/embeddings"] = true,
    ["/v1/responses"] = true,
}
local ESCAPES = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }
local QUOTE, BACKSLASH = 34, 92
local DEPTH = { [123] = 1, [91] = 1, [125] = -1, [93] = -1 }
local LONGEST_NAME, SHORT_BODY = 4096, 4096

local function unescape(text)
    local high
    return (text:gsub("\\(.)(%x?%x?%x?%x?)", function(letter, digits)
        if letter ~= "u" or #digits < 4 then
            return (ESCAPES[letter] or letter) .. digits
        end
        local code = tonumber(digits, 16)
        if code >= 0xD800 and code < 0xDC00 then
            high = code
            return ""
        elseif high and code >= 0xDC00 and code < 0xE000 then
            code = 0x10000 + (high - 0xD800) * 0x400 + code - 0xDC00
        end
        return utf8.char(code)
    end))
end

local function closing_quote(body, from)
    while true do
        local quote = body:find('"', from, true)
        if not quote then return nil end
        local before = quote - 1
        while body:byte(before) == BACKSLASH do before = before - 1 end
        if (quote - before) % 2 == 1 then return quote end
        from = quote + 1
    end
end

local function string_at(body, first)
    local last = closing_quote(body, first)
    return last and unescape(body:sub(first, math.min(last - 1, first + LONGEST_NAME)))
end

-- Where the value starts, if just one key at any depth is "model" and has a string. This skips the quotes of a long prompt.
local function only_model(body)
    local found
    local at = body:find('model"', 2, true)
    while at do
        local value = body:byte(at - 1) == QUOTE and body:byte(at - 2) ~= BACKSLASH and body:match('^%s*:%s*"()', at + 6)
        if value and found then return nil end
        found, at = value or found, body:find('model"', at + 6, true)
    end
    return found
end

-- The top-level "model" of a JSON object. Judging the rest is left to the replica.
local function model_of(body)
    local only = #body > SHORT_BODY and #body < routes.largest and only_model(body)
    if only then return string_at(body, only) end
    local from, depth = 1, 0
    while true do
        local at = body:match('^[^"{}%[%]]*()', from)
        local byte = body:byte(at)
        if byte == QUOTE then
            local last = closing_quote(body, at + 1)
            if not last then return nil end
            local value = depth == 1 and last - at < 40 and body:match('^%s*:%s*"()', last + 1)
            if value and unescape(body:sub(at + 1, last - 1)) == "model" then
                return string_at(body, value)
            end
            from = last + 1
        elseif byte then
            from, depth = at + 1, depth + DEPTH[byte]
        else
            return nil
        end
    end
end

local counts = {}

local function count(txn, status)
    local client = txn:get_var("txn.client") or ""
    if txn:get_var("txn.counts") and client ~= routes.own_client then
        local labels = ('client="%s",model="%s",status="%s"'):format(client, txn:get_var("txn.model") or "", status)
        counts[labels] = (counts[labels] or 0) + 1
    end
    txn:unset_var("txn.counts")
end

local function answer(txn, status, body, headers)
    local reply = txn:reply({ status = status, body = body, headers = headers })
    reply:add_header("content-type", "application/json")
    count(txn, status)
    txn:done(reply)
end

local function refuse(txn, name, headers)
    answer(txn, routes.errors[name].status, routes.errors[name].body, headers)
end

-- After a reload, this process's keys and replicas are out of date.
local function is_replaced(txn)
    if txn.f:stopping() == 0 then return false end
    txn:unset_var("txn.counts")
    txn:set_var("txn.backend", txn.f:fe_name() == "retries" and "retry" or "successor")
    return true
end

core.register_action("admit", { "http-req" }, function(txn)
    if is_replaced(txn) then
        txn:set_var("txn.admitted", 1)
        return
    end
    txn:set_var("txn.counts", 1)
    local method, path = txn.f:method(), txn.f:path() or ""
    if not txn:get_var("txn.client") then
        refuse(txn, "invalid_api_key", { ["www-authenticate"] = { "Bearer" } })
    elseif method == "GET" and path == "/v1/models" then
        answer(txn, 200, routes.listing)
    elseif method == "GET" and path:find("^/v1/models/") then
        local model = routes.models[txn.c:url_dec(path:sub(#"/v1/models/" + 1))]
        if model then answer(txn, 200, model.card) else refuse(txn, "model_not_found") end
    elseif not INFERENCE[path] then
        refuse(txn, "unknown_url")
    elseif method ~= "POST" then
        refuse(txn, "method_not_allowed", { allow = { "POST" } })
    else
        txn:set_var("txn.admitted", 1)
    end
end)

-- Of those with the fewest requests, each in turn.
local function least_loaded(txn, model)
    local best, least
    model.turn = (model.turn or 0) + 1
    for index = 1, #model.backends do
        local backend = model.backends[(model.turn + index) % #model.backends + 1]
        if txn.f:srv_is_up(backend .. "/replica") == 1 then
            local load = txn.f:be_conn(backend)
            if not best or load < least then best, least = backend, load end
        end
    end
    return best
end

core.register_action("route", { "http-req" }, function(txn)
    if is_replaced(txn) then return end
    local body = txn.f:req_body() or ""
    local name = model_of(body)
    if not name then
        return refuse(txn, #body >= routes.largest and "request_too_large" or "missing_model")
    end
    local model = routes.models[name]
    if not model and routes.complete then
        return refuse(txn, "model_not_found")
    end
    local backend = model and least_loaded(txn, model)
    if model then txn:set_var("txn.model", model.label) end
    if not backend then
        return refuse(txn, "no_replica", { ["retry-after"] = { "5" } })
    end
    txn:set_var("txn.backend", backend)
end)

-- A filter, since no rule sees the errors that HAProxy makes itself.
local Counter = { id = "count", flags = filter.FLT_CFG_FL_HTX }
Counter.__index = Counter

function Counter:new() return setmetatable({}, Counter) end

function Counter:http_headers(txn, message)
    if message:is_resp() then count(txn, message:get_stline().code) end
end

function Counter:end_analyze(txn)
    if txn:get_var("txn.counts") then count(txn, txn:get_var("txn.status") or 499) end
end

core.register_filter("count", Counter, function(counter) return counter end)

local function stats_of(replica)
    if not replica.backend then return { status = "out", scur = 0 } end
    return core.backends[replica.backend].servers.replica:get_stats()
end

local function serve(name, content_type, text)
    core.register_service(name, "http", function(applet)
        local body = text()
        applet:set_status(200)
        applet:add_header("content-type", content_type)
        applet:add_header("content-length", #body)
        applet:start_response()
        applet:send(body)
    end)
end

serve("metrics", "text/plain; version=0.0.4", function()
    local requests, up, active = {}, {}, {}
    for labels, number in pairs(counts) do
        requests[#requests + 1] = ("gpufleet_gateway_requests_total{%s} %d\n"):format(labels, number)
    end
    for index, replica in ipairs(routes.replicas) do
        local stats = stats_of(replica)
        up[index] = ("gpufleet_gateway_replica_up{%s} %d\n"):format(replica.labels, stats.status:find("^UP") and 1 or 0)
        active[index] = ("gpufleet_gateway_replica_requests{%s} %d\n"):format(replica.labels, stats.scur)
    end
    return table.concat({
        "# HELP gpufleet_gateway_requests_total Requests since the last reload.\n",
        "# TYPE gpufleet_gateway_requests_total counter\n",
        table.concat(requests),
        "# HELP gpufleet_gateway_replica_up Whether the replica gets requests.\n",
        "# TYPE gpufleet_gateway_replica_up gauge\n",
        table.concat(up),
        "# HELP gpufleet_gateway_replica_requests Requests in flight on the replica.\n",
        "# TYPE gpufleet_gateway_replica_requests gauge\n",
        table.concat(active),
    })
end)

serve("replicas", "application/json", function()
    local entries = {}
    for index, replica in ipairs(routes.replicas) do
        local stats = stats_of(replica)
        local check = ("%s %s"):format(stats.check_desc or "", stats.check_code or "")
        entries[index] = ('{%s, "state": "%s", "check": "%s"}'):format(replica.fields, stats.status:lower():match("%a+"), check)
    end
    return "[" .. table.concat(entries, ",\n") .. "]\n"
end)
