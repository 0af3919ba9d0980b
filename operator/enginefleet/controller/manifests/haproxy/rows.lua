-- Learns how many rows a request has from one pod's statistics, since reading each request would cost too much.

local commands, pods, routes = require("commands"), require("pods"), require("routes")

local rows = {}
local MOST_BYTES, LEAST_REQUESTS = 1 << 20, 20

local last = {}

local function statistics_of(address)
  local socket = commands.new_socket()
  socket:settimeout(2)
  if not socket:connect(address:find(":") and "[" .. address .. "]" or address, 8000) then return "" end
  socket:send("GET /v2/models/stats HTTP/1.0\r\n\r\n")
  local text = socket:receive(MOST_BYTES)
  socket:close()
  return text or ""
end

local function sum(text, pattern)
  local total = 0
  for count in text:gmatch(pattern) do total = total + tonumber(count) end
  return total
end

local function sample()
  local address
  for _, server in ipairs(pods.of("http_main")) do
    if (not address or server.address == last.address) and pods.is_up(server) then address = server.address end
  end
  if not address then return end
  local text = statistics_of(address)
  local counted = {
    address = address,
    rows = sum(text, '"inference_count":(%d+)'),
    requests = sum(text, '"inference_stats":{"success":{"count":(%d+)'),
  }
  local before = last.address == address and last.requests <= counted.requests and last or { rows = 0, requests = 0 }
  if counted.requests - before.requests < LEAST_REQUESTS then return end
  rows.per_request = math.min(math.max((counted.rows - before.rows) / (counted.requests - before.requests), 1), 1e9)
  last = counted
end

core.register_task(function()
  while true do
    local asked = routes.current.load
    if asked and not asked.first_token then
      local went_well, fault = pcall(sample)
      if not went_well then core.Alert("Lua cannot read a pod's statistics: " .. tostring(fault)) end
    end
    core.msleep(asked and asked.span * 250 or 1000)
  end
end)

return rows
