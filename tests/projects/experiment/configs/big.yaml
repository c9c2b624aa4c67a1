agent.size: 2
agent.layers: [9]
