-- Answers the operator, Prometheus and the kubelet. HAProxy loads this file, which loads the others.

local load, pods, requests, routes = require("load"), require("pods"), require("requests"), require("routes")
local json, secrets = require("json"), require("secrets")
require("releases")
local sequences = os.getenv("STATEFUL") and require("sequences")
local tokens = os.getenv("TOKENS") and require("tokens")
if os.getenv("TLS") then require("tls") end
if os.getenv("ACCESS_LOG") then require("access_log") end
local now, quoted = routes.now, json.quoted

local MODEL, DRAIN_SECONDS = os.getenv("MODEL"), tonumber(os.getenv("DRAIN_SECONDS"))
-- Longer than the operator takes to drop a pod that has failed.
local CUT_OFF_SECONDS = 15

local started, well_at

local function known(name)
  return quoted(name == "" and "unknown" or name)
end

-- Returns a `ReleaseCounters` for each release.
local function by_release(in_flight)
  local sums = {}
  for _, group in pairs(routes.groups) do
    local sum = sums[group.release] or { requests = 0, errors = 0, inFlight = 0, buckets = {} }
    sum.requests, sum.errors = sum.requests + group.recent.requests, sum.errors + group.recent.errors
    sum.inFlight = sum.inFlight + (in_flight[group] or 0)
    for bucket, count in pairs(group.recent.buckets) do sum.buckets[bucket] = (sum.buckets[bucket] or 0) + count end
    sums[group.release] = sum
  end
  return sums
end

local function counters()
  local _, in_flight, reached = pods.survey()
  local idle = (requests.note_use() and 0) or math.max(0, now() - (requests.last_use or started))
  return 200, (
    '{"routing":%s,"pods":%d,"sequencePods":%s,"held":%d,"expired":%d,"idleSeconds":%.3f,"uptimeSeconds":%.3f,'
      .. '"wasUsed":%s,"releases":%s,"load":%s,"secrets":%s}'
  ):format(
    quoted(pods.routes and pods.routes.id or ""), reached, sequences and sequences.pod_count() or "null",
    requests.held(), requests.expired, idle, math.max(0, now() - started), requests.last_use ~= nil,
    json.encode(by_release(in_flight)), load.report(requests.held()), json.encode(secrets.states)
  )
end

local function metrics()
  local healthy, in_flight = pods.survey()
  local lines = {}
  local function begin(name, kind, help)
    name = "enginefleet_router_" .. name
    table.insert(lines, ("# HELP %s %s\n# TYPE %s %s"):format(name, help, name, kind))
    return name
  end
  local function family(name, kind, help, of_group)
    name = begin(name, kind, help)
    if type(of_group) == "number" then
      return table.insert(lines, ("%s{model=%s} %d"):format(name, quoted(MODEL), of_group))
    end
    for _, group in pairs(routes.groups) do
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
    local count = 0
    for index, bound in ipairs(requests.BUCKETS) do
      count = count + (group.buckets[index] or 0)
      put(count, "_bucket", ('le="%s"'):format(bound))
    end
    put(group.timed, "_bucket", 'le="+Inf"')
    put(group.seconds, "_sum")
    put(group.timed, "_count")
  end)
  family("requests_in_flight", "gauge", "Requests that pods work on.", function(group, put) put(in_flight[group] or 0) end)
  family("pods", "gauge", "Pods that pass the router's health check.", function(group, put) put(healthy[group] or 0) end)
  family("weight", "gauge", "The weight of each pod.", function(group, put) put(group.weight) end)
  family("held_requests", "gauge", "Requests that wait for a pod to be ready.", requests.held())
  family("expired_requests_total", "counter", "Held requests that no pod came for.", requests.expired)
  family("queued_requests", "gauge", "Requests that wait for a pod to have room.", load.queued())
  family("shed_requests_total", "counter", "Requests that were refused since the pods were busy.", requests.shed)
  if tokens then
    family("unauthenticated_requests_total", "counter", "Requests without a valid token.", tokens.refused)
    local function put(name, caller, value, label)
      table.insert(lines, ("%s{model=%s,caller=%s%s} %d"):format(name, quoted(MODEL), quoted(caller), label, value))
    end
    local name = begin("caller_requests_total", "counter", "Requests with a valid token, by outcome.")
    for caller, own in pairs(tokens.callers) do
      for outcome, count in pairs(own.outcomes) do put(name, caller, count, ",outcome=" .. quoted(outcome)) end
    end
    name = begin("tokens", "gauge", "The tokens that the router accepts.")
    for caller, own in pairs(tokens.callers) do put(name, caller, own.tokens, "") end
  end
  return 200, table.concat(lines, "\n") .. "\n"
end

-- Answers once requests need more pods than there are, with a number above 0.
local function callers(applet)
  local deadline = now() + math.min(tonumber(applet.qs) or 0, 60)
  while requests.held() == 0 and not load.has_risen and now() < deadline do core.msleep(20) end
  return 200, tostring(math.max(requests.held(), load.has_risen and 1 or 0))
end

-- Only a restart brings back the process that lists the callers.
local function live()
  return tokens and tokens.is_stuck and 503 or 200, ""
end

-- A router that cannot reach the pods must not get requests, nor take the place of one that can.
local function ready()
  if not secrets.have_worked() or live() ~= 200 then return 503, "" end
  local _, _, reached, expected = pods.survey()
  local has_routes = pods.routes and pods.routes.id
  if (has_routes and expected == 0) or (reached > 0 and (has_routes or not sequences)) then well_at = now() end
  return well_at and now() < well_at + CUT_OFF_SECONDS and 200 or 503, ""
end

-- The kubelet stops HAProxy once this has answered. A stopping HAProxy looks for no more pods, so it waits for the
-- held requests too.
local function drain(applet)
  local deadline = now() + DRAIN_SECONDS
  routes.are_frozen = true -- the kubelet gives a stopping pod no new ones
  while now() < deadline or requests.held() > 0 do
    applet:set_var("proc.draining_until", math.floor(now()) + 2)
    requests.overstayed_at = now() >= deadline and now() or nil
    core.msleep(100)
  end
  return 200, ""
end

local function serve(name, answers)
  core.register_service(name, "http", function(applet)
    -- A stopping HAProxy spins, and then aborts, if a caller has hung up on a request that is still unread.
    repeat until applet:receive(4096) == ""
    local status, body = (answers[applet.path] or function() return 404, "" end)(applet)
    applet:set_status(status)
    applet:add_header("content-type", "text/plain; version=0.0.4")
    applet:add_header("content-length", #body)
    applet:start_response()
    applet:send(body)
  end)
end

serve("admin", { ["/counters"] = counters, ["/metrics"] = metrics, ["/callers"] = callers })
serve("kubelet", { ["/ready"] = ready, ["/live"] = live, ["/drain"] = drain })

core.register_init(function() started = now() end)
