"""The recurrent core that `agent.memory` puts between the torso and the heads."""
