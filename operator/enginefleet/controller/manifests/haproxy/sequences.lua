-- Sends each step of a sequence to the pod that has its state.
--
-- Triton refuses a step of a sequence that it does not know. But if a later step returns to the first pod, that pod
-- answers as if nothing were missing. So wherever routers could disagree about a pod, a request waits.
--
-- The ID of a single request may be compressed, come after megabytes of JSON, or be a tensor that a Python model
-- reads. All of those go to the sequence pod, which the operator names. A stream goes by the ID in its first message.

local pods, releases, requests, routes = require("pods"), require("releases"), require("requests"), require("routes")
local now = routes.now

-- The time in which every router learns of a change in the routes.
local AGREE_SECONDS = 3
-- A message's model and parameters come before its tensors, so this much of it is enough.
local HEAD_BYTES = 8000

-- Protobuf

local function varint(text, at)
  local value = 0
  for index = at, math.min(at + 9, #text) do
    local byte = text:byte(index)
    value = value | (byte & 127) << 7 * (index - at)
    if byte < 128 then return value, index + 1 end
  end
end

-- Iterates over a message's strings and nested messages, by field number, until one is cut off or of another type.
local function fields(text)
  local at = 1
  return function()
    local tag, after_tag = varint(text, at)
    if not tag or tag & 7 ~= 2 then return end
    local length, first = varint(text, after_tag)
    if not length or length < 0 or length > #text - first + 1 then return end
    at = first + length
    return tag >> 3, text:sub(first, at - 1)
  end
end

-- The model and the still encoded parameters of a call's first ModelInferRequest. Neither if it is compressed.
local function first_message(txn)
  local body, deadline = txn.f:req_body() or "", now() + 1
  if #body < 5 or body:byte(1) ~= 0 then return nil, {} end
  local wanted = math.min(5 + string.unpack(">I4", body, 2), HEAD_BYTES)
  while #body < wanted and now() < deadline do
    core.msleep(2)
    body = txn.f:req_body()
  end
  local model, parameters = nil, {}
  for number, value in fields(body:sub(6, wanted)) do
    if number == 1 then
      model = value
    elseif number == 4 then
      local entry = {}
      for part, text in fields(value) do entry[part] = text end
      parameters[entry[1] or ""] = entry[2]
    end
  end
  return model, parameters
end

local ENCODED_TRUE = "\8\1"

-- Streams

-- The sets of pods that the routes have given lately, the newest first. Each maps an address to its server.
local views = {}

local function note_pods()
  local servers, addresses = {}, {}
  for _, server in ipairs(pods.of("stream_sequences")) do
    servers[server.address] = server
    table.insert(addresses, server.address)
  end
  table.sort(addresses)
  local name = table.concat(addresses, " ")
  if views[1] and views[1].name == name then
    views[1].pods = servers
  elseif next(servers) then -- while there is no pod, no step can go astray
    table.insert(views, 1, { name = name, pods = servers, since = now() })
  end
  local forgotten = (tonumber(routes.current.sequence_idle_seconds) or math.huge) + AGREE_SECONDS
  while views[2] and views[#views - 1].since + forgotten < now() do table.remove(views) end
  return next(servers) ~= nil
end

-- Rendezvous hashing: all routers choose alike, and a pod that comes or goes moves only its own share of the IDs.
local function address_for(txn, id, view)
  local best, highest
  for address in pairs(view.pods) do
    local score = txn.c:xxh64(address .. id)
    if not highest or score > highest then best, highest = address, score end
  end
  return best
end

-- Nil while the ID has only just moved. If it has moved back to a pod, a step waits until that has forgotten it.
local function stream_server(txn, id, is_start)
  local address, has_moved = address_for(txn, id, views[1]), false
  for index = 2, #views do
    local age = now() - views[index - 1].since
    if address_for(txn, id, views[index]) ~= address then
      if age < AGREE_SECONDS then return nil end
      has_moved = true
    elseif has_moved and not is_start then
      return nil
    end
  end
  return views[1].pods[address]
end

-- Requests

local function sequence_pod(backend)
  local found = pods.of(backend)
  return #found == 1 and found[1] or nil
end

core.register_action("find_sequence", { "http-req" }, function(txn)
  local protocol = txn:get_var("txn.lane") == "http" and "http" or "grpc"
  local model, parameters = txn.f:path():match("^/v2/models/([^/]+)/"), {}
  if protocol == "grpc" then model, parameters = first_message(txn) end
  if routes.current.stateless[model] then return end
  local id = txn:get_var("txn.stream") and parameters.sequence_id
  local chosen
  requests.hold_until(txn, function()
    local server
    if id and note_pods() then
      server = stream_server(txn, id, parameters.sequence_start == ENCODED_TRUE)
    else
      server = sequence_pod(protocol .. "_sequences")
    end
    chosen = server and pods.is_up(server) and server
    return chosen or requests.would_wait_in_vain()
  end)
  if not chosen then return txn:set_var("txn.refusal", "the pod that keeps the state of this sequence is not ready") end
  if (releases.asked_for(txn) or chosen.release) ~= chosen.release then
    txn:set_var("txn.conflict", 1)
    return txn:set_var("txn.refusal", "a pod of another release keeps the state of this sequence")
  end
  txn:set_var("txn.backend", chosen.backend)
  txn:set_var("txn.pod", chosen.name)
end)

core.register_task(function()
  while true do
    note_pods()
    core.msleep(200)
  end
end)

return { pod_count = function() return math.max(#pods.of("http_sequences"), #pods.of("grpc_sequences")) end }
