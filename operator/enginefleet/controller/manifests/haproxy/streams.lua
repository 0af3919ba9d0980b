-- Ends the gRPC streams of a caller that has been removed, since a stream shows its token only once.
--
-- A Lua filter could check each message, but stalls the stream in HAProxy 3.0.

local commands = require("commands")

local streams = {}
-- Nothing tells Lua that a stream has ended, so a sweep also forgets those.
local SWEEP_AFTER_STREAMS = 10000

local by_id, opened, has_revoked = {}, 0, false

core.register_action("note_stream", { "http-req" }, function(txn)
  by_id[txn.f:txn_id32()], opened = { caller = txn:get_var("txn.caller") }, opened + 1
end)

function streams.end_those_of(caller)
  for _, stream in pairs(by_id) do
    if stream.caller == caller then stream.is_revoked, has_revoked = true, true end
  end
end

local function sweep(ask)
  local ended = {}
  for id in pairs(by_id) do ended[id] = true end
  for _, line in ipairs(ask("show sess")) do
    local address = not line:find(" be=http_") and line:match("^(0x%x+): .* fe=clients ")
    local id = address and tonumber((ask("show sess " .. address)[1] or ""):match(" id=(%d+) ") or "")
    if by_id[id] and by_id[id].is_revoked then
      ask("shutdown session " .. address)
    elseif id then
      ended[id] = nil
    end
  end
  for id in pairs(ended) do by_id[id] = nil end
end

core.register_task(function()
  while true do
    if has_revoked or opened > SWEEP_AFTER_STREAMS then
      has_revoked, opened = false, 0
      local went_well, fault = pcall(commands.converse, sweep)
      if not went_well then
        has_revoked = true
        core.Alert("Lua cannot end a caller's streams: " .. tostring(fault))
      end
    end
    core.msleep(500)
  end
end)

return streams
