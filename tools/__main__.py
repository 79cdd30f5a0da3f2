from tools.launch import tools

tools()
