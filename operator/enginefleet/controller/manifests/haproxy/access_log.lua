-- Gives each request an ID, and writes its line of the access log. HAProxy asks for the line once the request has ended.

local json, pods = require("json"), require("pods")

local FIELDS = {
  "time", "id", "traceId", "caller", "method", "path", "status", "grpcStatus", "release", "class", "pod",
  "queueMs", "podMs", "totalMs",
}

-- As nginx logs a client that left before its answer began.
local CLIENT_LEFT = 499

local function unless_empty(text)
  return text ~= "" and text or nil
end

-- HAProxy's timers are -1, or absent, for a step that a request never reached.
local function timer(milliseconds)
  return milliseconds and milliseconds >= 0 and milliseconds or nil
end

-- HAProxy cannot read trailers. Triton puts a call's error into the headers, and a stream's into its messages.
local function grpc_status(txn, has_ended_well)
  local in_headers = tonumber(txn:get_var("txn.grpc_status") or "")
  return in_headers or has_ended_well and txn.f:dst_port() == 8001 and not txn:get_var("txn.stream") and 0 or nil
end

core.register_fetches("log_line", function(txn)
  local server, began = pods.by_name[txn.f:srv_name() or ""], txn.f:request_date("ms")
  local ending = txn.f:txn_sess_term_state()
  local has_left = txn:get_var("txn.is_held") or ending:find("^C") and not timer(txn.f:res_timer_hdr())
  local status = has_left and CLIENT_LEFT or txn:get_var("txn.status")
  local total, queued = txn.f:txn_timer_total(), timer(txn.f:req_timer_queue())
  local entry = {
    time = ("%s.%03dZ"):format(os.date("!%Y-%m-%dT%H:%M:%S", began // 1000), began % 1000),
    id = txn:get_var("txn.id"),
    traceId = (txn:get_var("txn.traceparent") or ""):match("^%x%x%-(" .. ("%x"):rep(32) .. ")%-"),
    caller = unless_empty(txn:get_var("txn.caller")),
    method = txn:get_var("txn.method"),
    path = txn:get_var("txn.path"),
    status = status,
    grpcStatus = status == 200 and grpc_status(txn, ending == "--") or nil,
    queueMs = (txn:get_var("txn.held_ms") or 0) + (queued or 0),
    totalMs = total,
  }
  if server then
    entry.release, entry.class = unless_empty(server.release), unless_empty(server.class)
    entry.pod = server.pod or server.address
    entry.podMs = queued and math.max(0, total - (timer(txn.f:req_timer_hdr()) or 0) - queued)
  end
  local parts = {}
  for index, field in ipairs(FIELDS) do parts[index] = ('"%s":%s'):format(field, json.encode(entry[field])) end
  return "{" .. table.concat(parts, ",") .. "}"
end)
