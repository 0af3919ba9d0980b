-- Holds requests while no pod is ready, refuses those that would wait too long, and counts the others.

local load, pods, routes = require("load"), require("pods"), require("routes")
local tokens = os.getenv("TOKENS") and require("tokens")
local now = routes.now

local requests = {
  expired = 0, shed = 0, BUCKETS = { 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60 },
}
local HOLD_SECONDS, QUEUE_SECONDS = tonumber(os.getenv("HOLD_SECONDS")), tonumber(os.getenv("QUEUE_SECONDS"))
-- UNKNOWN, INTERNAL, UNAVAILABLE and DATA_LOSS. A client causes the others, by its request or its deadline.
local GRPC_SERVER_ERRORS = { ["2"] = true, ["13"] = true, ["14"] = true, ["15"] = true }
local ALL, LARGE = "0", "1"

function requests.in_use(key)
  local entry = core.proxies.in_use.stktable:lookup(key)
  return entry and entry.conn_cur or 0
end
local in_use = requests.in_use

-- Holding

local waiting = {}

-- The wait of a client that has left ends without a word, so each wait keeps proving that it is alive.
function requests.held()
  local count, stale = 0, now() - 1
  for wait, seen in pairs(waiting) do
    if seen < stale then waiting[wait] = nil else count = count + 1 end
  end
  return count
end

function requests.note_use()
  if requests.held() > 0 or in_use(ALL) > 0 then
    requests.last_use = now()
    return true
  end
end

function requests.hold_until(txn, is_over)
  local wait, began, earlier = {}, now(), txn:get_var("txn.held_ms") or 0
  local deadline = began + HOLD_SECONDS
  txn:set_var("txn.is_held", 1) -- which stays if the client leaves
  while not is_over() do
    if now() > deadline then
      requests.expired = requests.expired + 1
      break
    end
    waiting[wait], requests.last_use = now(), now()
    core.msleep(40)
    txn:set_var("txn.held_ms", earlier + math.floor((now() - began) * 1000))
  end
  waiting[wait] = nil
  txn:unset_var("txn.is_held")
end

-- For a request that only a pod in the routes can answer. The kubelet gives a stopping pod no new routes.
function requests.would_wait_in_vain()
  return now() < (requests.overstayed_at or 0) + 1
end

core.register_action("hold", { "http-req" }, function(txn)
  local lane = txn:get_var("txn.lane")
  requests.hold_until(txn, function() return txn.f:nbsrv(lane .. "_main") + txn.f:nbsrv(lane .. "_canary") > 0 end)
end)

core.register_fetches("is_canarys", function(txn)
  local lane = txn:get_var("txn.lane")
  if txn.f:nbsrv(lane .. "_canary") == 0 then return 0 end
  local is_alone = txn.f:nbsrv(lane .. "_main") == 0
  return (is_alone or txn.f:rand(100) < (routes.current.canary_percent or 0)) and 1 or 0
end)

-- Overload

function requests.refuse_as_busy(txn)
  requests.shed = requests.shed + 1
  txn:set_var("txn.refusal", "no pod could take the request in time")
end

core.register_action("shed", { "http-req" }, requests.refuse_as_busy)

-- Large gRPC calls wait in Triton, so their wait is foretold: by how many there are, and how fast they have been
-- answered since they came to be more than the pods work on at once.
local backlog = { seconds = 0, answered = 0, room = 0 }

local function follow_backlog(seconds)
  backlog.room = 0
  for _, backend in ipairs({ "grpc_main", "grpc_canary" }) do
    for _, server in ipairs(pods.of(backend)) do backlog.room = backlog.room + server.group.limit end
  end
  local kept = in_use(LARGE) > backlog.room and math.exp(-seconds / (2 * QUEUE_SECONDS)) or 0
  backlog.seconds, backlog.answered = backlog.seconds * kept + seconds, backlog.answered * kept
end

core.register_action("admit_large", { "http-req" }, function(txn)
  local ahead = in_use(LARGE) - backlog.room
  local is_known = backlog.seconds > (backlog.answered >= 1 and math.min(2, QUEUE_SECONDS) or QUEUE_SECONDS)
  if is_known and ahead * backlog.seconds > QUEUE_SECONDS * backlog.answered then requests.refuse_as_busy(txn) end
end)

-- Counting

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

local function count(txn, server, outcome)
  requests.last_use = now()
  if not server then -- it never left the queue
    if txn.f:status() == 503 then requests.shed = requests.shed + 1 end
    return
  end
  local group, recent = server.group, server.group.recent
  server.answered = server.answered + 1
  backlog.answered = backlog.answered + (txn:get_var("txn.large") or 0)
  group.outcomes[outcome] = group.outcomes[outcome] + 1
  if outcome ~= "client_error" then recent.requests = recent.requests + 1 end
  if outcome == "server_error" then recent.errors = recent.errors + 1 end
  if outcome ~= "ok" then return end
  -- `now` is another clock than `date`, which `began` came from, and the two drift apart.
  local seconds = not txn:get_var("txn.stream") and math.max(0, txn.f:date(0, "us") - txn:get_var("txn.began")) / 1e6
  load.note_answer(group, seconds, txn:get_var("txn.events"))
  if seconds then
    local bucket = routes.bucket_of(seconds)
    recent.buckets[bucket] = (recent.buckets[bucket] or 0) + 1
    group.seconds, group.timed = group.seconds + seconds, group.timed + 1
    for index, bound in ipairs(requests.BUCKETS) do
      if seconds <= bound then
        group.buckets[index] = (group.buckets[index] or 0) + 1
        break
      end
    end
  end
end

-- Counts a request. Returns the release that answered, since a second call to Lua would add latency.
core.register_fetches("record", function(txn)
  local server, outcome = pods.by_name[txn.f:srv_name() or ""], outcome_of(txn)
  if txn:get_var("txn.began") then count(txn, server, outcome) end
  if tokens then tokens.count(txn:get_var("txn.caller"), outcome) end
  return server and server.release or ""
end)

-- Sleep

-- Whether a health check is one that the model would pass if it were awake. A repository's models are not known here.
core.register_fetches("asks_after_model", function(txn)
  local path = txn.f:path()
  local name = path:match("^/v2/models/([^/]+)/")
  if path:find("/ModelReady$") then -- the name is the message's first field
    name = (txn.f:req_body() or ""):match("^.....\n[\128-\255]?.([%w.-]*)") or ""
  end
  return (not name or os.getenv("REPOSITORY") or name == os.getenv("MODEL")) and 1 or 0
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

core.register_task(function()
  while true do
    local before = now()
    core.msleep(200)
    requests.note_use()
    follow_backlog(now() - before)
  end
end)

return requests
