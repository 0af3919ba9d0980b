-- Opens the sockets of all tasks, and runs commands of HAProxy's runtime API.

local commands = {}
local API = "abns@commands-" .. os.getenv("POD_IP")

local is_conversing = false

function commands.new_socket()
  while is_conversing do core.msleep(10) end
  return core.tcp()
end

-- Returns the reply, or "" if HAProxy is stopping.
function commands.run(...)
  local socket = commands.new_socket()
  if not socket:connect(API) then return "" end
  socket:send(table.concat({ ... }, ";") .. "\n")
  local reply = socket:receive("*a")
  socket:close()
  return reply or ""
end

-- Calls `talk` with a function that runs a command and returns its lines. No other socket opens meanwhile: HAProxy
-- crashes if `show sess ADDRESS` meets a socket of Lua's, which may get the address of a session that has just ended.
function commands.converse(talk)
  local socket = commands.new_socket()
  local function ask(command)
    socket:send(command .. "\n")
    local lines = {}
    while true do
      local line = assert(socket:receive("*l")):gsub("^> ", "")
      if line == "" then return lines end
      table.insert(lines, line)
    end
  end
  if not socket:connect(API) then return end
  is_conversing = true
  local went_well, fault = pcall(function()
    ask("prompt")
    talk(ask)
  end)
  is_conversing = false
  socket:close()
  assert(went_well, fault)
end

return commands
