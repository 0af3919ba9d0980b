-- Holds requests while no pod is ready, and counts them. The operator puts the constants in front of this file.

local PROTOCOLS = { "http", "grpc" }
local BUCKETS = { 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60 }
-- UNKNOWN, INTERNAL, UNAVAILABLE and DATA_LOSS. A client causes the others, by its request or its deadline.
local GRPC_SERVER_ERRORS = { ["2"] = true, ["13"] = true, ["14"] = true, ["15"] = true }

local function now()
  local time = core.now()
  return time.sec + time.usec / 1e6
end

local started, last_use, has_reached_a_pod
local waiting, expired = {}, 0
local slots, group_of_server = {}, {}
-- By backend, the slots that `sequences.lua` chooses from. Their requests count for the group that has the same pod.
local sequence_slots = {}

for _, group in ipairs(GROUPS) do
  group.outcomes = { ok = 0, client_error = 0, server_error = 0 }
  group.buckets, group.seconds, group.timed = {}, 0, 0
  for index in ipairs(BUCKETS) do group.buckets[index] = 0 end
end

-- Pods

local function address_of(slot)
  local address = slot.server:get_addr()
  return address and address:find(":") and address or nil
end

-- GROUPS has the narrowest first, so a pod counts for the first group that has it.
local function share_out()
  local taken = {}
  for _, slot in ipairs(slots) do
    local address = address_of(slot)
    local counts = address ~= nil and not taken[address]
    if counts then taken[address] = slot.group end
    if counts ~= slot.counts and slot.group.breadth > 0 then
      slot.server:set_weight(tostring(counts and slot.group.weight or 0))
    end
    slot.counts = counts
  end
  for _, backend in pairs(sequence_slots) do
    for _, slot in ipairs(backend) do
      group_of_server[slot.name] = taken[address_of(slot)] or group_of_server[slot.name] or GROUPS[#GROUPS]
    end
  end
end

local function occupied(backend)
  local found = {}
  for _, slot in ipairs(sequence_slots[backend]) do
    if address_of(slot) then table.insert(found, slot) end
  end
  return found
end

local function survey()
  local pods, in_flight, total = {}, {}, 0
  for _, slot in ipairs(slots) do
    if slot.counts then
      local stats, group = slot.server:get_stats(), slot.group
      in_flight[group] = (in_flight[group] or 0) + (stats.scur or 0)
      if slot.protocol == "http" and stats.status:find("^UP") and (stats.check_status or ""):find("L7OK") then
        pods[group], total = (pods[group] or 0) + 1, total + 1
      end
    end
  end
  for backend in pairs(sequence_slots) do
    for _, slot in ipairs(occupied(backend)) do
      local group = group_of_server[slot.name] or GROUPS[#GROUPS]
      in_flight[group] = (in_flight[group] or 0) + (slot.server:get_stats().scur or 0)
    end
  end
  return pods, in_flight, total
end

-- Use

-- The wait of a client that has left ends without a word, so each wait keeps proving that it is alive.
local function held()
  local count, stale = 0, now() - 1
  for wait, seen in pairs(waiting) do
    if seen < stale then waiting[wait] = nil else count = count + 1 end
  end
  return count
end

local function note_use()
  local entry = core.proxies.in_use.stktable:lookup("0")
  if held() > 0 or (entry and entry.conn_cur > 0) then
    last_use = now()
    return true
  end
end

local function hold_until(is_over)
  local wait, deadline = {}, now() + HOLD_SECONDS
  while not is_over() do
    if now() > deadline then
      expired = expired + 1
      break
    end
    waiting[wait], last_use = now(), now()
    core.msleep(40)
  end
  waiting[wait] = nil
end

core.register_action("hold", { "http-req" }, function(txn, protocol)
  local function has_pod(pool)
    return core.backends[protocol .. pool] and txn.f:nbsrv(protocol .. pool) > 0
  end
  hold_until(function() return has_pod("_main") or has_pod("_canary") end)
end, 1)

local function outcome_of(txn)
  local status, grpc_status = txn.f:status(), txn.f:res_hdr("grpc-status")
  if txn:get_var("txn.mistake") then
    return "client_error"
  elseif grpc_status then
    return GRPC_SERVER_ERRORS[grpc_status] and "server_error" or grpc_status == "0" and "ok" or "client_error"
  elseif status >= 500 and status ~= 501 then
    return "server_error"
  end
  return status < 400 and "ok" or "client_error"
end

core.register_fetches("record", function(txn)
  last_use = now()
  local group = group_of_server[txn.f:srv_name() or ""]
  if not group then return 0 end
  local outcome = outcome_of(txn)
  group.outcomes[outcome] = group.outcomes[outcome] + 1
  if outcome == "ok" and not txn:get_var("txn.stream") then
    local seconds = math.max(0, (txn.f:date(0, "us") - txn:get_var("txn.began")) / 1e6)
    group.seconds, group.timed = group.seconds + seconds, group.timed + 1
    for index, bound in ipairs(BUCKETS) do
      if seconds <= bound then group.buckets[index] = group.buckets[index] + 1 end
    end
  end
  return 1
end)

-- What the operator, Prometheus and the kubelet ask

local function quoted(text)
  return '"' .. text:gsub('[%c"\\]', "?") .. '"'
end

local function known(name)
  return quoted(name == "" and "unknown" or name)
end

local function counters()
  local _, in_flight, pods = survey()
  local releases, entries = {}, {}
  for _, group in ipairs(GROUPS) do
    local sum, outcomes = releases[group.release] or { 0, 0, 0 }, group.outcomes
    releases[group.release] = {
      sum[1] + outcomes.ok + outcomes.server_error, sum[2] + outcomes.server_error, sum[3] + (in_flight[group] or 0)
    }
  end
  for release, sum in pairs(releases) do
    table.insert(entries, ('%s:{"requests":%d,"errors":%d,"inFlight":%d}'):format(quoted(release), table.unpack(sum)))
  end
  local idle = (note_use() and 0) or math.max(0, now() - (last_use or started))
  local sequence_pods = next(sequence_slots) and math.max(#occupied("http_sequences"), #occupied("grpc_sequences"))
  return 200, (
    '{"routing":%s,"pods":%d,"sequencePods":%s,"held":%d,"expired":%d,"idleSeconds":%.3f,"uptimeSeconds":%.3f,'
      .. '"wasUsed":%s,"releases":{%s}}'
  ):format(
    quoted(ROUTING), pods, sequence_pods or "null", held(), expired, idle, math.max(0, now() - started),
    last_use ~= nil, table.concat(entries, ",")
  )
end

local function metrics()
  local pods, in_flight = survey()
  local lines = {}
  local function family(name, kind, help, of_group)
    name = "enginefleet_router_" .. name
    table.insert(lines, ("# HELP %s %s\n# TYPE %s %s"):format(name, help, name, kind))
    if type(of_group) == "number" then
      return table.insert(lines, ("%s{model=%s} %d"):format(name, quoted(MODEL), of_group))
    end
    for _, group in ipairs(GROUPS) do
      local labels = ("model=%s,release=%s,gpu_class=%s"):format(quoted(MODEL), known(group.release), known(group.class))
      of_group(group, function(value, suffix, label)
        table.insert(lines, ("%s%s{%s%s} %s"):format(name, suffix or "", labels, label and "," .. label or "", value))
      end)
    end
  end
  family("requests_total", "counter", "Inference requests that went to a pod, by outcome.", function(group, put)
    for outcome, count in pairs(group.outcomes) do put(count, "", "outcome=" .. quoted(outcome)) end
  end)
  family("request_seconds", "histogram", "Time until a good answer began, less any hold.", function(group, put)
    for index, bound in ipairs(BUCKETS) do put(group.buckets[index], "_bucket", ('le="%s"'):format(bound)) end
    put(group.timed, "_bucket", 'le="+Inf"')
    put(group.seconds, "_sum")
    put(group.timed, "_count")
  end)
  family("requests_in_flight", "gauge", "Requests that pods work on.", function(group, put) put(in_flight[group] or 0) end)
  family("pods", "gauge", "Pods that pass the router's health check.", function(group, put) put(pods[group] or 0) end)
  family("weight", "gauge", "The weight of each pod.", function(group, put) put(group.weight) end)
  family("held_requests", "gauge", "Requests that wait for a pod.", held())
  family("expired_requests_total", "counter", "Held requests that no pod came for.", expired)
  return 200, table.concat(lines, "\n") .. "\n"
end

local function callers(seconds)
  local deadline = now() + math.min(tonumber(seconds) or 0, 60)
  while held() == 0 and now() < deadline do core.msleep(20) end
  return 200, tostring(held())
end

-- A router that cannot reach the pods must not take the place of one that can. A sleeping model has none to reach.
local function ready()
  has_reached_a_pod = has_reached_a_pod or select(3, survey()) > 0
  return (has_reached_a_pod or MAY_SLEEP and now() > started + 2) and 200 or 503, ""
end

-- The kubelet stops HAProxy once this has answered. A stopping HAProxy looks for no more pods, so it waits for the
-- held requests too.
local function drain(applet)
  local deadline = now() + DRAIN_SECONDS
  while now() < deadline or held() > 0 do
    applet:set_var("proc.draining_until", math.floor(now()) + 2)
    core.msleep(100)
  end
  return 200, ""
end

core.register_service("admin", "http", function(applet)
  local answers = {
    ["/counters"] = counters,
    ["/metrics"] = metrics,
    ["/ready"] = ready,
    ["/live"] = function() return 200, "" end,
    ["/callers"] = function() return callers(applet.qs) end,
    ["/drain"] = function() return drain(applet) end,
  }
  local status, body = (answers[applet.path] or function() return 404, "" end)()
  applet:set_status(status)
  applet:add_header("content-type", "text/plain; version=0.0.4")
  applet:add_header("content-length", #body)
  applet:start_response()
  applet:send(body)
end)

-- Field 1 is 1: `live`, `ready` and SERVING alike.
core.register_service("grpc_yes", "tcp", function(applet)
  local line
  repeat line = applet:getline() until not line or line == "" or line == "0\r\n" -- the request's last chunk
  applet:send(
    "HTTP/1.1 200 OK\r\ncontent-type: application/grpc\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
      .. "7\r\n\0\0\0\0\2\8\1\r\n0\r\ngrpc-status: 0\r\n\r\n"
  )
end)

core.register_init(function()
  started = now()
  for number, group in ipairs(GROUPS) do
    for _, protocol in ipairs(PROTOCOLS) do
      for name, server in pairs(core.backends[protocol .. "_" .. group.pool].servers) do
        if name:find("^" .. number .. "_") then
          group_of_server[name] = group
          table.insert(slots, { server = server, group = group, protocol = protocol, counts = false })
        end
      end
    end
  end
end)

core.register_task(function()
  while true do
    share_out()
    note_use()
    core.msleep(next(waiting) and 20 or 200)
  end
end)
